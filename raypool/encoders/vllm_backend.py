"""The default backend: the model's own processor and tower, as vLLM implements them."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from raypool.config import Config
from raypool.encoders.base import EncoderBackend, Packed, Preprocessed
from raypool.errors import ConfigError
from raypool.media.decode import Media
from raypool.results import ImageLayout
from raypool.types import GraphStatus, Layout, Modality, Tensors
from raypool.vllm_ext.config.args import model_config
from raypool.vllm_ext.processor.clips import ClipProcessor
from raypool.vllm_ext.processor.frames import split_video
from raypool.vllm_ext.processor.layouts import MediaProcessor, from_stored
from raypool.vllm_ext.processor.pixels import shrink
from raypool.vllm_ext.processor.supplied import SuppliedTensors
from raypool.vllm_ext.processor.tensors import from_wire
from raypool.vllm_ext.processor.tiles import split
from raypool.vllm_ext.tower.compiled import CompiledGraphs
from raypool.vllm_ext.tower.compiler import Compiler
from raypool.vllm_ext.tower.graphs import GraphedTower, Graphs, NoGraphsError
from raypool.vllm_ext.tower.model import Item, Tower
from raypool.vllm_ext.tower.samples import cheapest_samples
from raypool.vllm_ext.weights import weight_bytes

# One image already saturates a CPU, so a larger batch only makes its first image wait.
_CPU_BATCH_COST = 256


class VllmBackend(EncoderBackend):
    uses_model_processor = True

    def __init__(self, model_id: str, *, config: Config) -> None:
        super().__init__(model_id)
        self._config = config
        self._model = model_config(config)
        self._processor = MediaProcessor(self._model)
        self._compiler: Compiler | None = None
        self._learned: dict[Modality, SuppliedTensors] = {}

    @classmethod
    def arguments_from_pool(cls, config: Config, width: int) -> dict[str, Any]:
        return {"config": config}

    def preprocess(self, media: Media) -> Preprocessed:
        """A clip may be given on another thread, while this one has an image."""
        if media.modality == "image":
            item, layout = self._processor(media.image(), media.processor_kwargs)
        else:
            item, layout = self._clips(media)
        return Preprocessed(item, layout.cost, expansion=layout.expansion)

    def preprocess_tensors(self, tensors: Tensors) -> tuple[Item, Layout]:
        if tensors.layout is not None:
            return from_wire(tensors.data), tensors.layout
        return self._supplied(tensors.modality)(tensors)

    def pack_item(self, item: Item, cost: int) -> Packed:
        tiles = split(item, cost, self._model) or split_video(item, cost, self._model)
        if not tiles:
            return Packed([shrink(item)])
        hashes, pieces, costs = zip(*tiles, strict=True)
        return Packed([*map(shrink, pieces)], hashes, costs if len({*costs}) > 1 else ())

    def unpack_items(self, pieces: Sequence[Item]) -> list[Item]:
        return self._tower.to_device(pieces)

    def restore_layout(self, stored: ImageLayout) -> Layout:
        modality, metadata = from_stored(stored.metadata)
        if modality not in self._processor.modalities:
            raise ConfigError(f"cache.preload holds {modality}, which this pool does not take")
        return self._supplied(modality).layout(metadata, stored.tokens)

    @cached_property
    def _clips(self) -> ClipProcessor:
        return ClipProcessor(self._model, self._config.media)

    def _supplied(self, modality: Modality) -> SuppliedTensors:
        if modality not in self._learned:
            processor = self._processor if modality == "image" else self._clips.processor
            self._learned[modality] = SuppliedTensors(processor, modality)
        return self._learned[modality]

    def build(self, model_id: str) -> None:
        self._tower = tower = Tower(self._config)
        self._graphed = GraphedTower(tower)
        self._sample = cheapest_samples(self._processor)[0]
        (self._sample_rows,) = tower.encode([self._sample])
        self.width = self._sample_rows.shape[-1]

        wanted, self.buckets = self.buckets, ()
        if wanted != ():
            try:
                self._start_graphs(wanted)
            except NoGraphsError as reason:
                self._graphed.stay_eager(str(reason))
            except Exception as error:
                self._graphed.give_up(error)
        budget = _CPU_BATCH_COST if tower.on_cpu else tower.max_batch_cost
        self.max_batch_cost = min(budget, max(self.buckets, default=budget))
        if not tower.on_cpu:
            tower.reserve_memory()  # last, because a capture empties torch's cache

    def _start_graphs(self, buckets: Sequence[int] | None) -> None:
        kind = CompiledGraphs if self._tower.on_cpu else Graphs
        graphs = kind(self._tower, buckets)
        if isinstance(graphs, CompiledGraphs):
            self._compiler = Compiler(self._config)
            self._graphed.wait_for_compiler()
            args = graphs, self._compiler
            threading.Thread(target=self._adopt_when_compiled, args=args, daemon=True).start()
        else:
            graphs.capture_all()
            self._graphed.adopt(graphs, self._sample, self._sample_rows)
        self.buckets, self.max_batch_items = graphs.token_budgets, graphs.max_batch_size

    def _adopt_when_compiled(self, graphs: CompiledGraphs, compiler: Compiler) -> None:
        try:
            graphs.load(compiler.ensure())
            self._graphed.adopt(graphs, self._sample, self._sample_rows)
        except Exception as error:
            if not compiler.cancelled:
                compiler.discard()  # if the cached program is damaged, the next start replaces it
                self._graphed.give_up(error)

    def forward_batch(self, items: Sequence[Any], target_bucket: int | None) -> list[torch.Tensor]:
        # vLLM's manager rounds up to the same rung from the same ladder.
        return self._graphed.encode(items, graphed=target_bucket is not None)

    def graph_status(self) -> GraphStatus:
        return self._graphed.status

    def weight_bytes(self) -> int:
        return weight_bytes(self._tower.model)

    def close(self) -> None:
        if self._compiler is not None:
            self._compiler.cancel()
