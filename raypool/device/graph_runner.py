"""Runs a tower whose inputs have one fixed size from graphs. It needs only torch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from raypool.errors import ConfigError, describe
from raypool.media.rows import compare
from raypool.protocol.status import GraphStatus

logger = logging.getLogger(__name__)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class GraphRunner:
    """Pads a batch to a bucket, replays that bucket's graph, and slices the result.

    `forward` maps `[tiles, *tile_shape]` to `[tiles, rows, width]`, each tile on its own. An image
    is one tile or several. On CUDA each bucket is a CUDA graph; on CPU the same static buffer goes
    through `torch.compile`. Construct and use a runner on one thread.
    """

    @torch.inference_mode()
    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        tile_shape: Sequence[int],
        *,
        buckets: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> None:
        """`buckets` are in embedding tokens: `None` for the defaults, or empty to run eagerly."""
        self._forward = forward
        self._input = torch.zeros(1, *tile_shape, dtype=dtype, device=device or default_device())
        _, self.tile_cost, self.width = forward(self._input).shape
        if buckets is None:
            tiles = (1, 2, 4, 8, 16, 32) if self._input.is_cuda else (1, 2, 4)
            buckets = [count * self.tile_cost for count in tiles]
        if odd := [bucket for bucket in buckets if bucket < 1 or bucket % self.tile_cost]:
            raise ConfigError(f"buckets {odd} are not multiples of a tile's {self.tile_cost} rows")

        self._replays: dict[int, Callable[[], Tensor]] = {}
        self.status = GraphStatus(eager_reason="no buckets")
        if buckets:
            try:
                self._capture(sorted(set(buckets), reverse=True))
                self.status = GraphStatus(graphs="ready")
            except Exception as error:
                # Ending a broken capture raises too, and hides the error that broke it.
                cause = describe(error.__context__ or error)
                logger.warning("The tower runs eagerly: %s", cause)
                self.give_up_memory()
                self.status = GraphStatus(graphs="failed", eager_reason=cause)

    @property
    def buckets(self) -> list[int]:
        """The buckets that have a graph. Each graph has been checked against the eager tower."""
        return sorted(self._replays)

    @torch.inference_mode()
    def run(self, images: Sequence[Tensor], target_bucket: int | None) -> list[Tensor]:
        """Encode images of `[tiles, *tile_shape]`, and return `[rows, width]` for each.

        Without a bucket, the batch runs eagerly.
        """
        if odd := [[*i.shape] for i in images if i.shape[1:] != self._input.shape[1:]]:
            raise ValueError(f"expected tiles of {[*self._input.shape[1:]]}, got images of {odd}")
        costs = [len(image) * self.tile_cost for image in images]
        if target_bucket is None or not self._replays:
            output = self._forward(torch.cat([image.to(self._input) for image in images]))
            self.status = replace(self.status, eager_runs=self.status.eager_runs + 1)
        elif target_bucket in self._replays and sum(costs) <= target_bucket:
            output = self._replay(images, target_bucket)
            self.status = replace(self.status, graph_runs=self.status.graph_runs + 1)
        else:
            raise ValueError(f"no graph holds {sum(costs)} rows at {target_bucket}: {self.buckets}")
        return list(output.flatten(0, 1).split(costs))

    def give_up_memory(self) -> None:
        """Drop the graphs and their input buffer. Any later batch runs eagerly."""
        self._replays, self._input = {}, self._input[:1].clone()

    def _replay(self, images: Sequence[Tensor], bucket: int) -> Tensor:
        used = 0
        for image in images:
            self._input[used : used + len(image)] = image
            used += len(image)
        self._input[used : bucket // self.tile_cost] = 0
        return self._replays[bucket]()[:used].clone()  # the next replay overwrites its output

    def _capture(self, buckets: list[int]) -> None:
        """Capture the largest bucket first, so that the smaller graphs fit in its memory."""
        self._input = self._input.new_zeros(buckets[0] // self.tile_cost, *self._input.shape[1:])
        if self._input.is_cuda:
            capture = partial(_cuda_graph, self._forward, torch.cuda.graph_pool_handle())
        else:
            capture = partial(_compiled, torch.compile(self._forward))
        for bucket in buckets:
            self._replays[bucket] = capture(self._input[: bucket // self.tile_cost])
        for bucket in buckets:
            # Leave a tile of padding if there is room, to also catch a `forward` that mixes tiles.
            tiles = torch.randn_like(self._input[: max(1, bucket // self.tile_cost - 1)])
            compare(self._replay([tiles], bucket), self._forward(tiles))


def _compiled(forward: Callable[[Tensor], Tensor], buffer: Tensor) -> Callable[[], Tensor]:
    torch._dynamo.maybe_mark_dynamic(buffer, 0)  # one compilation serves all buckets of 2+ tiles
    return partial(forward, buffer)


def _cuda_graph(
    forward: Callable[[Tensor], Tensor], pool: tuple[int, int], buffer: Tensor
) -> Callable[[], Tensor]:
    # Libraries set themselves up on first use, which must not happen during the capture.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            forward(buffer)
    torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which a failed capture does not.
    with (
        torch.cuda.stream(side),
        torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"),
    ):
        output = forward(buffer)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
