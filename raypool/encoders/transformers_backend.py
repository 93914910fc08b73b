"""The `transformers` backend. It needs no Ray or vLLM."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoProcessor

from raypool.device.graph_runner import GraphRunner, default_device
from raypool.encoders.base import EncoderBackend, Preprocessed
from raypool.encoders.projector import load_projector
from raypool.errors import ConfigError, suggestion
from raypool.protocol.status import GraphStatus
from raypool.vllm_compat.names import Flag

if TYPE_CHECKING:
    from raypool.config import Config
    from raypool.media.decode import Media

_TILED = ("idefics3", "smolvlm")
_PLAIN = ("vit", "siglip_vision_model", "clip_vision_model", "dinov2")


class TransformersBackend(EncoderBackend):
    """A backend that runs a transformers vision model of fixed input size on a `GraphRunner`."""

    def __init__(
        self,
        model_id: str,
        *,
        model: str | None = None,
        revision: str | None = None,
        projector: str | None = None,
        layer: int | None = None,
        drop_cls: bool = False,
        processor: Mapping[str, Any] | None = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(model or model_id)
        self._revision, self._projector, self._dtype = revision, projector, getattr(torch, dtype)
        self._layer, self._drop_cls = layer, drop_cls
        settings = dict(processor or {})
        self._processor_kwargs = settings | settings.pop("images_kwargs", {})
        config = AutoConfig.from_pretrained(self.model_id, revision=revision)
        self._vision = getattr(config, "vision_config", config)
        self._tiled = config.model_type in _TILED
        self._has_cls = self._vision.model_type != "siglip_vision_model"
        if not self._tiled and (self._vision.model_type not in _PLAIN or _is_vlm(config)):
            raise ConfigError(
                "the transformers backend runs SmolVLM, Idefics3, ViT, SigLIP, CLIP and DINOv2, "
                f"but {self.model_id} is {config.model_type}; see encoder.options.model"
            )
        if self._tiled and (layer is not None or drop_cls):
            raise ConfigError("encoder.options: layer and drop_cls do not apply to SmolVLM")

    @classmethod
    def arguments_from_pool(cls, config: "Config", width: int) -> dict[str, Any]:
        args = config.engine.args
        has_own = {"model", "revision"} & config.encoder.options.keys()
        revision = {} if has_own else {"revision": args.get(Flag.REVISION)}
        return {"dtype": args[Flag.DTYPE], "processor": config.processor, **revision}

    @cached_property
    def _processor(self) -> Any:
        kind = AutoProcessor if self._tiled else AutoImageProcessor
        loaded = kind.from_pretrained(
            self.model_id, revision=self._revision, **self._processor_kwargs
        )
        known = getattr(loaded, "image_processor", loaded).valid_kwargs.__annotations__
        for name in self._processor_kwargs.keys() - known.keys():  # transformers would drop it
            raise ConfigError(f"processor.{name}: unknown key{suggestion(name, known)}")
        return loaded

    @cached_property
    def tile_shape(self) -> tuple[int, int, int]:
        """The shape of the processor's tiles. For DINOv2 it differs from the model's config."""
        if self._tiled:
            return 3, self._vision.image_size, self._vision.image_size
        size = self._processor.crop_size if self._processor.do_center_crop else self._processor.size
        if not size.get("height"):
            raise ConfigError(f"{self.model_id}'s processor must resize or crop to one fixed size")
        return 3, size["height"], size["width"]

    def preprocess(self, media: "Media") -> Preprocessed:
        if not self._tiled:
            tiles = self._processor(media.image(), return_tensors="pt")["pixel_values"]
            height, width = (side // self._vision.patch_size for side in tiles.shape[2:])
            keeps_cls = self._has_cls and not self._drop_cls
            return Preprocessed(tiles.to(self._dtype), height * width + keeps_cls)
        inputs = self._processor(
            [media.image()],
            self._processor.image_token,
            add_special_tokens=False,
            return_tensors="pt",
        )
        tiles, tokens = inputs["pixel_values"][0], inputs["input_ids"][0].tolist()
        cost = tokens.count(self._processor.image_token_id)
        return Preprocessed(tiles.to(self._dtype), cost, tokens=tokens)

    def build(self, model_id: str) -> None:
        whole = AutoModel.from_pretrained(self.model_id, revision=self._revision, dtype=self._dtype)
        head = torch.nn.Sequential(whole.connector) if self._tiled else torch.nn.Sequential()
        if self._projector:
            head.append(projector := load_projector(self._projector))
            width = (
                whole.config.text_config.hidden_size if self._tiled else self._vision.hidden_size
            )
            if projector[0].in_features != width:
                raise ConfigError(
                    f"projector {self._projector} takes embeddings of width "
                    f"{projector[0].in_features}, but {self.model_id} gives {width}"
                )
        vision = getattr(whole, "vision_model", whole)
        skip = int(self._drop_cls and self._has_cls)
        self.tower = (
            _Tiles(vision, head) if self._tiled else _Tower(vision, head, self._layer, skip)
        )
        self.tower.to(default_device(), self._dtype).eval()
        self.runner = self._new_runner()
        self.buckets, self.width = self.runner.buckets, self.runner.width
        if not self.buckets:
            self.max_batch_cost = self.runner.tile_cost * (32 if torch.cuda.is_available() else 4)

    def _new_runner(self) -> GraphRunner:
        return GraphRunner(self.tower, self.tile_shape, buckets=self.buckets, dtype=self._dtype)

    def forward_batch(self, items: Sequence[Any], target_bucket: int | None) -> list[torch.Tensor]:
        return self.runner.run(items, target_bucket)

    def give_up_memory(self) -> None:
        if torch.cuda.is_available():
            self.runner.give_up_memory()
            self.tower.to("cpu")

    def take_back_memory(self) -> None:
        if torch.cuda.is_available():
            self.tower.to(default_device())
            self.runner = self._new_runner()

    def graph_status(self) -> GraphStatus:
        return self.runner.status

    def tower_weights(self) -> Iterable[torch.Tensor]:
        return self.tower.parameters()

    def model_settings(self) -> dict[str, Any]:
        images = getattr(self._processor, "image_processor", self._processor)
        return {"vision_config": self._vision.to_dict(), "image_processor": images.to_dict()}

    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.tower.parameters())


def _is_vlm(config: Any) -> bool:
    """Whether this is a model like LLaVA, whose CLIP or SigLIP tower is not its `vision_model`."""
    return hasattr(config, "vision_config") and config.model_type not in ("clip", "siglip")


class _Tower(torch.nn.Module):
    def __init__(
        self, vision: torch.nn.Module, head: torch.nn.Module, layer: int | None, skip: int
    ):
        super().__init__()
        self.vision, self.head, self.layer, self.skip = vision, head, layer, skip

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        output = self.vision(pixel_values=tiles, output_hidden_states=self.layer is not None)
        states = (
            output.last_hidden_state if self.layer is None else output.hidden_states[self.layer]
        )
        return self.head(states[:, self.skip :])


class _Tiles(torch.nn.Module):
    """SmolVLM's tower on whole tiles, which need no mask.

    The tower's own `forward` makes a mask on the CPU and copies it to the device, which a CUDA
    graph cannot capture.
    """

    def __init__(self, vision: torch.nn.Module, head: torch.nn.Module):
        super().__init__()
        self.vision, self.head = vision, head

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        side = tiles.shape[-1] // self.vision.patch_size
        patches = tiles.new_ones(tiles.shape[0], side, side, dtype=torch.bool)
        embedded = self.vision.embeddings(tiles, patches)
        states = self.vision.encoder(inputs_embeds=embedded).last_hidden_state
        return self.head(self.vision.post_layernorm(states))
