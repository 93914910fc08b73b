"""Runs the tower from graphs, and checks every graph against the eager tower before it serves."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.parallel_state import graph_capture
from vllm.model_executor.models.interfaces import supports_encoder_cudagraph
from vllm.platforms import current_platform
from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager

from raypool.encoders.vllm.tower.eager import Inputs, Item
from raypool.encoders.vllm.tower.model import Tower
from raypool.encoders.vllm.tower.widths import with_audio_padding
from raypool.errors import GraphError, describe
from raypool.media.rows import compare
from raypool.protocol.media import Modality
from raypool.protocol.status import GraphStatus
from raypool.vllm_compat import private

logger = logging.getLogger(__name__)

_ONLY_INHERITS_GRAPHS = {"GlmOcrForConditionalGeneration"}
"""Models that inherit vLLM's methods for graphs, but whose tower lacks a layer that those use."""

_GRAPHED: tuple[Modality, ...] = "image", "audio"
_NO_POSITION = -1


class NoGraphsError(GraphError):
    """The tower cannot have graphs on this device. This is expected, and is not a failure."""


class Graphs(private.ReplayHook, EncoderCudaGraphManager):
    """vLLM's graph manager, which pads a batch to a bucket, replays its CUDA graph and slices."""

    def __init__(self, tower: Tower, buckets: Sequence[int] | None) -> None:
        taken = [each for each in _GRAPHED if each in tower.budget.mm_max_toks_per_item]
        if not taken:
            raise NoGraphsError("only a tower for images or audio is graphed")
        name = type(tower.model).__name__
        if not supports_encoder_cudagraph(tower.model) or name in _ONLY_INHERITS_GRAPHS:
            raise NoGraphsError(f"vLLM has no graphable form of {name}'s tower")
        if buckets:
            tower.vllm_config.compilation_config.encoder_cudagraph_token_budgets = sorted(buckets)
        with set_current_vllm_config(tower.vllm_config):
            super().__init__(tower.vllm_config, tower.device, tower.dtype, tower.model)
        if not (graphed := [*filter(self.supports_modality, taken)]):
            raise NoGraphsError("vLLM does not graph this tower on this device with these options")
        self.modality: Modality = graphed[0]
        """What the graphs encode. Qwen3-Omni has graphs for its audio, and none for its images."""
        # Videos are not replayed, and room for their frames would only add padding to a graph.
        self.max_frames_per_batch = 0
        self._replayed: set[Hashable] = set()
        self._tower = tower

    @torch.inference_mode()
    def capture_all(self) -> None:
        with set_current_vllm_config(self.vllm_config), graph_capture(device=self.device):
            self.capture(graph_pool=current_platform.graph_pool_handle())
            torch.accelerator.synchronize()

    @torch.inference_mode()
    def run(self, inputs: Inputs) -> tuple[list[torch.Tensor], set[Hashable]]:
        """Return the embeddings, and the graphs that made them: none if the batch ran eagerly."""
        self._replayed = set()
        if not pads_images(self.model):
            model = self.vllm_config.model_config
            rows = [with_audio_padding(each, model) for each in self.execute(inputs)]
            return rows, self._replayed
        # When vLLM's manager runs such a model eagerly, it still slices the result as if padded.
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
        """Run `inputs`, and return the graphs used. Raises if the result differs from `eager`.

        It also raises if no graph was used, although the inputs fit a bucket.
        """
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
    """A tower that runs eagerly until it is given graphs, and again if a graph misbehaves."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._graphs: Graphs | None = None
        self._trusted: set[Hashable] = set()
        self._tensors: set[str] = set()
        """The names of the tensors that the graphs take. A batch with other names runs eagerly."""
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
            # Running out of memory may be temporary, so it is no reason to give up the graphs.
            if not isinstance(error, torch.OutOfMemoryError):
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
        """Check a graph's first batch against the eager tower, and return the eager embeddings.

        The check uses real images, as generated samples may not reach every bucket of every model.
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
    """Whether the model is Gemma 4. It goes by class name, as importing a family takes a second."""
    return any(kind.__name__ == "Gemma4ForConditionalGeneration" for kind in type(model).__mro__)


def without_padding(rows: list[torch.Tensor], inputs: Inputs) -> list[torch.Tensor]:
    """Cut off the rows that Gemma 4's graphs return for padding.

    Gemma 4 pads every image to one number of patches. Its eager tower leaves the padding's rows
    out, and the prompt has no place for them. In a graph's output, they follow the image's own
    rows.
    """
    kept = []
    for padded, positions in zip(rows, inputs["pixel_position_ids"], strict=True):
        real_patches = int((positions != _NO_POSITION).any(-1).sum())
        kept.append(padded[: len(padded) * real_patches // len(positions)])
    return kept
