"""Manages a tower's graphs through start-up, weight updates and sleep."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from raypool.config import Config
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.samples import cheapest_samples
from raypool.encoders.vllm.tower.compiled import CompiledGraphs
from raypool.encoders.vllm.tower.compiler import Compiler
from raypool.encoders.vllm.tower.graphs import GraphedTower, Graphs, NoGraphsError
from raypool.encoders.vllm.tower.model import Tower
from raypool.protocol.media import Modality

_FROZEN = "its weights have been updated, and the compiled tower has the first ones"


class GraphManager:
    """Makes a tower's graphs, rechecks them after a weight update, and remakes them after sleep."""

    def __init__(self, tower: Tower, processor: MediaProcessor, config: Config) -> None:
        self._tower, self._processor, self._config = tower, processor, config
        self.graphed = GraphedTower(tower)
        self._sample_rows: torch.Tensor
        self._choose_sample(processor.modalities[0])
        self.width: int = self._sample_rows.shape[-1]
        self.buckets: Sequence[int] = ()
        self.max_batch_items: int | None = None
        self._graphs: Graphs | None = None
        """Set once the graphs can run, and kept even while the tower runs eagerly."""
        self._compiler: Compiler | None = None
        self._is_as_built, self._changing = True, threading.Lock()

    def start(self, buckets: Sequence[int] | None) -> None:
        """Make the graphs. `buckets` is `None` for vLLM's defaults, or `()` to run eagerly."""
        if buckets != ():
            with self._or_eager():
                self._make_graphs(buckets)
        if not self._tower.on_cpu:
            # This comes last, because a capture empties torch's cache.
            self._tower.reserve_memory(self.buckets, self._sample)

    @contextmanager
    def updating(self, is_as_built: bool) -> Iterator[None]:
        """Wrap an in-place weight update, and check the graphs again afterwards.

        CUDA graphs read the new weights at the old addresses. A compiled tower has its weights
        frozen in, so it serves only if `is_as_built`.
        """
        with self._changing:  # so that no compiled tower is checked during the update
            yield
            self._tower.renew_derived_tensors()
            self._is_as_built = is_as_built
            (self._sample_rows,) = self._tower.encode([self._sample])
            with self._or_eager():
                self._adopt()

    def sleep(self) -> None:
        """Move the tower off the GPU. Graphs are dropped, as they cannot free and retake memory."""
        if not self._tower.on_cpu:
            if self._graphs is not None:
                self._graphs = None
                self.graphed.stay_eager("it is asleep")
            self._tower.move_to("cpu")
            # On the GPU, this tensor would keep torch from freeing its whole memory segment.
            self._sample_rows = self._sample_rows.cpu()

    def wake(self) -> None:
        if not self._tower.on_cpu:
            self._tower.move_to(self._tower.device)
            self._sample_rows = self._sample_rows.to(self._tower.device)
            self._tower.renew_derived_tensors()
            self.start(tuple(self.buckets))

    def pause_compiler(self, is_paused: bool) -> None:
        if compiler := self._compiler:
            compiler.pause(is_paused)

    def close(self) -> None:
        if self._compiler is not None:
            self._compiler.cancel()

    def _choose_sample(self, modality: Modality) -> None:
        """Choose the item on which the graphs are compared with the eager tower."""
        self._sample_modality = modality
        self._sample = cheapest_samples(self._processor, modality)[0]
        (self._sample_rows,) = self._tower.encode([self._sample])

    def _make_graphs(self, buckets: Sequence[int] | None) -> None:
        graphs = (CompiledGraphs if self._tower.on_cpu else Graphs)(self._tower, buckets)
        if graphs.modality != self._sample_modality:
            self._choose_sample(graphs.modality)
        if isinstance(graphs, CompiledGraphs):
            self._compiler = Compiler(self._config)
            self.graphed.wait_for_compiler()
            args = graphs, self._compiler
            threading.Thread(target=self._adopt_when_compiled, args=args, daemon=True).start()
        else:
            graphs.capture_all()
            self.graphed.adopt(graphs, self._sample, self._sample_rows)
            self._graphs = graphs
        self.buckets, self.max_batch_items = graphs.token_budgets, graphs.max_batch_size

    def _adopt_when_compiled(self, graphs: CompiledGraphs, compiler: Compiler) -> None:
        try:
            graphs.load(compiler.ensure())
            with self._changing:
                self._graphs = graphs
                self._adopt()
        except Exception as error:
            self._graphs = self._compiler = None
            if not compiler.cancelled:
                compiler.discard()  # if the cached program is damaged, the next start replaces it
                self.graphed.give_up(error)

    def _adopt(self) -> None:
        if self._compiler is not None and not self._is_as_built:
            self.graphed.stay_eager(_FROZEN)
        elif self._graphs is not None:
            self.graphed.adopt(self._graphs, self._sample, self._sample_rows)
        elif self._compiler is not None:
            self.graphed.wait_for_compiler()

    @contextmanager
    def _or_eager(self) -> Iterator[None]:
        try:
            yield
        except NoGraphsError as reason:
            self.graphed.stay_eager(str(reason))
        except Exception as error:
            self.graphed.give_up(error)
