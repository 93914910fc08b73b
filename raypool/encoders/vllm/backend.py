"""The `vllm` backend, which is the default."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from raypool.config import Config
from raypool.encoders.base import EncoderBackend, Packed, Preprocessed
from raypool.encoders.vllm.processor.clip_forecast import ClipForecaster
from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.encoders.vllm.processor.frames import split_video
from raypool.encoders.vllm.processor.images import process_image
from raypool.encoders.vllm.processor.layouts import MediaProcessor, ProcessorSpans, from_stored
from raypool.encoders.vllm.processor.supplied import SuppliedTensors
from raypool.encoders.vllm.processor.tensors import from_wire, shrink, size_of
from raypool.encoders.vllm.processor.tiles import split
from raypool.encoders.vllm.tower.eager import Item
from raypool.encoders.vllm.tower.graph_manager import GraphManager
from raypool.encoders.vllm.tower.model import Tower
from raypool.errors import ConfigError
from raypool.media.decode import Media
from raypool.protocol.media import Forecast, Layout, Modality, Tensors
from raypool.protocol.status import GraphStatus
from raypool.results import ImageLayout
from raypool.vllm_compat.args import model_config
from raypool.vllm_compat.modules import weight_bytes

# One image already saturates a CPU, so a larger batch only makes its first image wait.
_CPU_BATCH_COST = 256

_PROCESSORS = {
    "image_processor": "image_processor",
    "video_processor": "video_processor",
    "feature_extractor": "audio_processor",
}


class VllmBackend(EncoderBackend):
    """A backend that runs the model's own processor and tower, as vLLM implements them."""

    uses_model_processor = True

    def __init__(self, model_id: str, *, config: Config) -> None:
        super().__init__(model_id)
        self._config = config
        self._model = model_config(config)
        self._processor = MediaProcessor(self._model)
        self._learned: dict[Modality, SuppliedTensors] = {}

    @classmethod
    def arguments_from_pool(cls, config: Config, width: int) -> dict[str, Any]:
        return {"config": config}

    def preprocess(self, media: Media) -> Preprocessed:
        """Process one item. One thread may process a clip while another processes an image."""
        if media.modality == "image":
            item, layout = process_image(self._processor, media)
        else:
            item, layout = self._clips(media)
        return Preprocessed(item, layout.cost, expansion=layout.expansion)

    def forecast_clip(self, media: Media) -> Forecast:
        return self._clip_forecaster(media)

    def preprocess_tensors(self, tensors: Tensors) -> tuple[Item, Layout]:
        if tensors.layout is not None:
            return from_wire(tensors.data), tensors.layout
        return self._supplied(tensors.modality)(tensors)

    def pack_item(self, item: Item, cost: int) -> Packed:
        tiles = split(item, cost, self._model) or split_video(item, cost, self._model)
        if not tiles:
            return Packed([shrink(item)], whole_bytes=size_of(item))
        hashes, pieces, costs = zip(*tiles, strict=True)
        uneven_costs = costs if len({*costs}) > 1 else ()
        return Packed([*map(shrink, pieces)], hashes, uneven_costs, size_of(item))

    def unpack_items(self, pieces: Sequence[Item]) -> list[Item]:
        return self._tower.to_device(pieces)

    def restore_layout(self, stored: ImageLayout) -> Layout:
        modality, metadata = from_stored(stored.metadata)
        if modality not in self._processor.modalities:
            raise ConfigError(f"cache.preload holds {modality}, which this pool does not take")
        return self._supplied(modality).layout(metadata, stored.tokens)

    def span_tokens(self, layout: Layout) -> list[int]:
        return ProcessorSpans(self._processor.processor).tokens(layout)

    def tower_weights(self) -> Iterable[torch.Tensor]:
        return self._tower.tensors().values()

    def model_settings(self) -> dict[str, Any]:
        """Return the model's and processors' settings as loaded, from whichever files."""
        info = self._processor.processor.info
        whole, settings = info.get_hf_processor(), {"config": info.get_hf_config().to_dict()}
        for attribute, name in _PROCESSORS.items():
            if (part := getattr(whole, attribute, None)) is not None:
                # Some of vLLM's own processors are plain objects.
                settings[name] = part.to_dict() if hasattr(part, "to_dict") else _plain_fields(part)
        return settings

    @cached_property
    def _clips(self) -> ClipProcessor:
        return ClipProcessor(self._model, self._config.media)

    @cached_property
    def _clip_forecaster(self) -> ClipForecaster:
        return ClipForecaster(self._model, self._config.media)

    def _supplied(self, modality: Modality) -> SuppliedTensors:
        if modality not in self._learned:
            processor = self._processor if modality == "image" else self._clips.processor
            self._learned[modality] = SuppliedTensors(processor, modality)
        return self._learned[modality]

    def build(self, model_id: str) -> None:
        self._tower = tower = Tower(self._config, self.max_item_cost, self.may_raise_item_cost)
        self.max_item_cost = tower.max_item_cost
        self._graphs = GraphManager(tower, self._processor, self._config)
        self._graphs.start(self.buckets)
        self.width, self.buckets = self._graphs.width, self._graphs.buckets
        self.max_batch_items = self._graphs.max_batch_items
        budget = _CPU_BATCH_COST if tower.on_cpu else tower.max_batch_cost
        self.max_batch_cost = min(budget, max(self.buckets, default=budget))

    def forward_batch(self, items: Sequence[Any], target_bucket: int | None) -> list[torch.Tensor]:
        # vLLM's graph manager has the same buckets, so it picks `target_bucket` by itself.
        return self._graphs.graphed.encode(items, graphed=target_bucket is not None)

    def graph_status(self) -> GraphStatus:
        return self._graphs.graphed.status

    def weight_bytes(self) -> int:
        return weight_bytes(self._tower.model)

    def model_tensors(self) -> dict[str, torch.Tensor]:
        return self._tower.tensors()

    def updating_tensors(self, is_as_built: bool) -> AbstractContextManager[None]:
        return self._graphs.updating(is_as_built)

    def pause_background_work(self, is_paused: bool) -> None:
        self._graphs.pause_compiler(is_paused)

    def give_up_memory(self) -> None:
        self._graphs.sleep()

    def take_back_memory(self) -> None:
        self._graphs.wake()

    def close(self) -> None:
        if hasattr(self, "_graphs"):  # a backend that was never built has no graphs
            self._graphs.close()


def _plain_fields(part: object) -> dict[str, Any]:
    plain = (str, int, float, list, tuple, dict)
    return {name: value for name, value in vars(part).items() if isinstance(value, plain)}
