"""The tower's fast path, and the check that every graph passes before it serves."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.parallel_state import graph_capture
from vllm.model_executor.models.interfaces import supports_encoder_cudagraph
from vllm.platforms import current_platform
from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager

from raypool.encoders.vllm.tower.model import Inputs, Item, Tower
from raypool.errors import GraphError, describe
from raypool.media.rows import compare
from raypool.protocol.status import GraphStatus
from raypool.vllm_compat import private

logger = logging.getLogger(__name__)

_NO_POSITION = -1


class NoGraphsError(GraphError):
    """The model has no graphed form here. That is a fact, not a failure."""


class Graphs(private.ReplayHook, EncoderCudaGraphManager):
    """vLLM's manager, which pads a batch to a bucket, replays its CUDA graph and slices."""

    def __init__(self, tower: Tower, buckets: Sequence[int] | None) -> None:
        if "image" not in tower.budget.mm_max_toks_per_item:
            raise NoGraphsError("only a tower for images is graphed")
        if not supports_encoder_cudagraph(tower.model):
            raise NoGraphsError(
                f"vLLM has no graphable form of {type(tower.model).__name__}'s tower"
            )
        if buckets:
            tower.vllm_config.compilation_config.encoder_cudagraph_token_budgets = sorted(buckets)
        with set_current_vllm_config(tower.vllm_config):
            super().__init__(tower.vllm_config, tower.device, tower.dtype, tower.model)
        if not self.supports_modality("image"):
            raise NoGraphsError("vLLM does not graph this tower on this device with these options")
        self.max_frames_per_batch = 0  # only images are replayed, and room for frames pads a graph
        self._replayed: set[Hashable] = set()
        self._tower = tower

    @torch.inference_mode()
    def capture_all(self) -> None:
        with set_current_vllm_config(self.vllm_config), graph_capture(device=self.device):
            self.capture(graph_pool=current_platform.graph_pool_handle())
            torch.accelerator.synchronize()

    @torch.inference_mode()
    def run(self, inputs: Inputs) -> tuple[list[torch.Tensor], set[Hashable]]:
        """The rows, and the graphs that made them: none if the manager fell back to eager."""
        self._replayed = set()
        if not pads_images(self.model):
            return self.execute(inputs), self._replayed
        # When the manager runs these eagerly, it still slices the result as if it were padded.
        if self._fits_a_graph(inputs):
            rows = self.execute(inputs)
            if self._replayed:
                return without_padding(rows, inputs), self._replayed
        return self._tower.forward(inputs), set()

    def _fits_a_graph(self, inputs: Inputs) -> bool:
        items = self.model.get_encoder_cudagraph_item_specs(inputs)
        rows = sum(item.get_path_output_tokens("default") for item in items)
        return len(items) <= self.max_batch_size and rows <= self.token_budgets[-1]

    def verify(self, inputs: Inputs, eager: Sequence[torch.Tensor]) -> set[Hashable]:
        """The graphs that reproduced these rows. Raises if they did not, or were never used."""
        rows, used = self.run(inputs)
        if not used and sum(map(len, eager)) <= self.token_budgets[-1]:
            raise GraphError("the graphs do not accept the processor's output")
        compare(rows, eager)
        return used

    def replay(
        self, inputs: Inputs, bucket: int, path: str, axis_keys: tuple[Hashable, ...]
    ) -> torch.Tensor | None:
        output = super().replay(inputs, bucket, path, axis_keys)
        if output is not None:
            self._replayed.add((path, bucket, axis_keys))
        return output


class GraphedTower:
    """Runs eagerly until it is given graphs, and again for good if one of them misbehaves."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._graphs: Graphs | None = None
        self._trusted: set[Hashable] = set()
        self._tensors: set[str] = set()
        """The names in a batch of images. Any other batch runs eagerly."""
        self._state = GraphStatus()
        self._graph_runs = self._eager_runs = 0

    @property
    def status(self) -> GraphStatus:
        return replace(self._state, graph_runs=self._graph_runs, eager_runs=self._eager_runs)

    def wait_for_compiler(self) -> None:
        self._state = GraphStatus(graphs="compiling", eager_reason="the tower is being compiled")

    def adopt(self, graphs: Graphs, sample: Item, eager_rows: torch.Tensor) -> None:
        """Serve from these graphs if they reproduce the sample. Any thread may call this."""
        (inputs,) = self._tower.batches([sample])
        used, self._tensors = graphs.verify(inputs, [eager_rows]), {*inputs}
        self._trusted, self._graphs, self._state = used, graphs, GraphStatus(graphs="ready")

    def stay_eager(self, reason: str) -> None:
        self._graphs, self._state = None, GraphStatus(eager_reason=reason)

    def give_up(self, error: Exception) -> None:
        logger.warning("The tower runs eagerly: %s", describe(error))
        self._graphs, self._state = None, GraphStatus(graphs="failed", eager_reason=describe(error))

    def encode(self, items: Sequence[Item], graphed: bool) -> list[torch.Tensor]:
        run = self._graphed if graphed else self._eager
        return [rows for inputs in self._tower.batches(items) for rows in run(inputs)]

    def _eager(self, inputs: Inputs) -> list[torch.Tensor]:
        rows = self._tower.forward(inputs)
        self._eager_runs += 1
        return rows

    def _graphed(self, inputs: Inputs) -> list[torch.Tensor]:
        if (graphs := self._graphs) is None or inputs.keys() != self._tensors:
            return self._eager(inputs)
        try:
            rows, used = graphs.run(inputs)
        except Exception as error:
            rows = self._eager(inputs)  # if this raises too, the images are at fault
            if not isinstance(error, torch.OutOfMemoryError):  # which may pass
                self.give_up(error)
            return rows
        if not used:
            self._eager_runs += 1
        elif used <= self._trusted:
            self._graph_runs += 1
        else:
            return self._audit(inputs, rows, used)
        return rows

    def _audit(
        self, inputs: Inputs, rows: list[torch.Tensor], used: set[Hashable]
    ) -> list[torch.Tensor]:
        """A bucket's first batch runs both ways and is answered by eager.

        Real images reach every bucket of every model, which no generated sample can promise.
        """
        eager = self._eager(inputs)
        if all(expected.isfinite().all() for expected in eager):
            try:
                compare(rows, eager)
                self._trusted |= used
            except GraphError as error:
                self.give_up(error)
        return eager


def pads_images(model: torch.nn.Module) -> bool:
    """By name, as importing a family takes a second."""
    return any(kind.__name__ == "Gemma4ForConditionalGeneration" for kind in type(model).__mro__)


def without_padding(rows: list[torch.Tensor], inputs: Inputs) -> list[torch.Tensor]:
    """Cut off the rows that Gemma 4's graphs return for padding.

    Gemma 4 pads every image to one number of patches. Its eager tower leaves the padding's rows
    out, and the prompt has no place for them. They follow the image's own rows.
    """
    kept = []
    for padded, positions in zip(rows, inputs["pixel_position_ids"], strict=True):
        real_patches = int((positions != _NO_POSITION).any(-1).sum())
        kept.append(padded[: len(padded) * real_patches // len(positions)])
    return kept
