"""The typed config. docs/configuration.md describes every key."""

import json
import os
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from raypool.config_options import api_key_in, lora_module, option_name, put_options
from raypool.config_reading import explain, read_yaml
from raypool.errors import ConfigError, suggestion
from raypool.vllm_compat.names import Flag

MAX_IMAGE_PIXELS = 210_000_000
"""Above the 200 megapixels of the largest phone cameras."""
BUILTIN_BACKENDS = ("vllm", "transformers", "embeddings")

# `auto` in YAML becomes `None`, which leaves the choice to the code that uses the value.
_Auto = BeforeValidator(lambda value: None if value == "auto" else value)
_Count = Annotated[int, Field(ge=1, strict=True)]
AutoCount: TypeAlias = Annotated[_Count | None, _Auto]
AutoSize: TypeAlias = Annotated[Annotated[ByteSize, Field(ge=0)] | None, _Auto]
PositiveAutoSize: TypeAlias = Annotated[Annotated[ByteSize, Field(gt=0)] | None, _Auto]
ReplicaCount: TypeAlias = Annotated[Annotated[int, Field(ge=0, strict=True)] | None, _Auto]
_OneOrMany = BeforeValidator(lambda v: [v] if isinstance(v, str | os.PathLike | SecretStr) else v)
_PathAsText = BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, data: object) -> object:
        return {} if data is None else data


class RoleConfig(_Section):
    """Which nodes a role's actors may run on."""

    labels: dict[str, str] = {}
    resources: dict[str, Annotated[float, Field(gt=0)]] = {}

    @property
    def selects_nodes(self) -> bool:
        return bool(self.labels or self.resources)


class ScalingConfig(_Section):
    """The `encoder.scaling` section: when the pool adds and removes encoders."""

    target_wait_s: float = Field(default=2, gt=0)
    up_after_s: float = Field(default=5, ge=0)
    down_after_s: float = Field(default=300, ge=0)


class EncoderConfig(RoleConfig):
    """The `encoder` section: which backend runs the tower, on how many actors and GPUs."""

    backend: str = "vllm"
    options: dict[str, Any] = {}
    replicas: ReplicaCount = None
    max_replicas: AutoCount = None
    scaling: ScalingConfig = ScalingConfig()
    gpus: Annotated[Annotated[float, Field(ge=0.01, le=1, strict=True)] | None, _Auto] = None
    graphs: Literal["auto", "off"] = "auto"
    threads: AutoCount = None

    @property
    def is_builtin(self) -> bool:
        return self.backend in BUILTIN_BACKENDS

    @model_validator(mode="after")
    def _scales_upwards_from_at_least_one(self) -> Self:
        if self.max_replicas and (self.replicas == 0 or self.max_replicas < (self.replicas or 1)):
            raise ValueError("max_replicas needs replicas, the minimum, from 1 up to it")
        return self

    @field_validator("backend")
    @classmethod
    def _builtin_or_import_path(cls, name: str) -> str:
        if name in BUILTIN_BACKENDS or ":" in name:
            return name
        known = ", ".join(BUILTIN_BACKENDS)
        raise ValueError(
            f"{name!r} is neither built in ({known}) nor 'pkg.module:Class'"
            + suggestion(name, BUILTIN_BACKENDS)
        )

    @field_validator("graphs", mode="before")
    @classmethod
    def _yaml_reads_off_as_false(cls, value: object) -> object:
        return ("auto" if value else "off") if isinstance(value, bool) else value


class PreprocessorConfig(RoleConfig):
    """The `preprocessor` section: how many actors decode files, and on which nodes."""

    replicas: AutoCount = None


class RouterConfig(_Section):
    """The `router` section: who encodes, the size of batches, and the limits on the queue."""

    encode_on: Literal["auto", "encoders", "engines"] = "auto"
    max_batch_cost: AutoCount = None
    buckets: Annotated[Annotated[tuple[_Count, ...], Field(min_length=1)] | None, _Auto] = None
    max_wait_ms: float = Field(default=0, ge=0)
    max_queued_cost: AutoCount = None
    max_queued_size: PositiveAutoSize = None
    max_ahead_size: AutoSize = None


class RecoveryConfig(_Section):
    """The `recovery` section: the retries and timeouts with which the pool handles failures."""

    max_tries: _Count = 3
    stuck_after_s: float = Field(default=300, gt=0)
    start_timeout_s: float = Field(default=3600, gt=0)
    wait_timeout_s: float = Field(default=600, gt=0)
    request_timeout_s: float = Field(default=3600, gt=0)


class CacheConfig(_Section):
    """The `cache` section: the sizes of the caches, and the stored embeddings to preload."""

    max_size: AutoSize = None
    max_pixels_size: AutoSize = None
    max_files_size: AutoSize = None
    preload: Annotated[tuple[Annotated[str, _PathAsText], ...], _OneOrMany] = ()


class EngineConfig(RoleConfig):
    """The `engine` section: how many vLLM engines run, and with which arguments."""

    replicas: ReplicaCount = None
    threads: AutoCount = None
    region_size: PositiveAutoSize = None
    steps: Literal["auto", "whole"] = "auto"
    updatable: Annotated[Annotated[bool, Field(strict=True)] | None, _Auto] = None
    args: dict[str, Any] = {}

    @field_validator("args")
    @classmethod
    def _spell_with_underscores(cls, args: dict[str, Any]) -> dict[str, Any]:
        args = {option_name(name): value for name, value in args.items()}
        # vLLM validates the other arguments, but placement reads these before vLLM does.
        for name in Flag.PARALLEL_SIZES:
            if type(size := args.get(name, 1)) is not int or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}")
        if args.get(Flag.ENABLE_TOWER_LORA) and args.get(Flag.ENABLE_LORA) is None:
            args[Flag.ENABLE_LORA] = True  # as in vLLM
        if modules := args.get(Flag.LORA_MODULES):
            listed = modules if isinstance(modules, list | tuple) else [modules]
            args[Flag.LORA_MODULES] = [lora_module(each) for each in listed if each]
        return args

    def media_io(self, modality: str) -> Any:
        """The settings that `--media-io-kwargs` gives for this modality."""
        settings = self.args.get(Flag.MEDIA_IO_KWARGS) or {}
        return (json.loads(settings) if isinstance(settings, str) else settings).get(modality) or {}

    @property
    def adapts_tower(self) -> bool:
        """Whether adapters may change the tower and its connector."""
        return bool(self.args.get(Flag.ENABLE_TOWER_LORA))

    @property
    def gpus(self) -> int:
        """How many GPUs one engine spans."""
        return prod(self.args.get(name, 1) for name in Flag.PARALLEL_SIZES)


class MediaConfig(_Section):
    """The `media` section: where media may come from, and how large it may be."""

    allowed_domains: Annotated[tuple[str, ...], _OneOrMany] = ()
    allow_private_hosts: bool = False
    allowed_paths: Annotated[tuple[Path, ...], _OneOrMany] = ()
    max_images: _Count = 999
    max_image_size: ByteSize = Field(default=ByteSize(64 << 20), gt=0)
    max_image_pixels: _Count = MAX_IMAGE_PIXELS
    max_image_memory: ByteSize = Field(default=ByteSize(2 << 30), gt=0)
    max_pages: _Count = 100
    page_dpi: _Count = 144
    max_page_pixels: _Count = 4096 * 4096
    max_page_memory: ByteSize = Field(default=ByteSize(1 << 30), gt=0)
    page_timeout_s: float = Field(default=120, gt=0)
    max_clip_size: ByteSize = Field(default=ByteSize(1 << 30), gt=0)
    max_clip_s: float = Field(default=4 * 3600, gt=0)
    max_video_frames: _Count = 2048
    max_frame_pixels: _Count = 8192 * 4352
    max_decoded_size: ByteSize = Field(default=ByteSize(2 << 30), gt=0)
    max_total_size: ByteSize = Field(default=ByteSize(1 << 30), gt=0)
    fetch_timeout_s: float = Field(default=30, gt=0)
    proxy: HttpUrl | None = Field(default=None, repr=False)

    @property
    def page_pixels(self) -> int:
        """The most pixels with which a PDF's page is drawn."""
        return min(self.max_page_pixels, self.max_image_pixels)


class ServerConfig(_Section):
    """The `server` section: the number of HTTP front ends, their API keys and their limits."""

    replicas: AutoCount = None
    api_keys: Annotated[tuple[Annotated[SecretStr, Field(min_length=1)], ...], _OneOrMany] = ()
    max_body_size: ByteSize = Field(default=ByteSize(512 << 20), gt=0)
    max_pending_size: ByteSize = Field(default=ByteSize(2 << 30), gt=0)
    max_response_size: ByteSize = Field(default=ByteSize(1 << 30), gt=0)
    upload_timeout_s: float = Field(default=60, gt=0)
    drain_timeout_s: float = Field(default=30, ge=0)

    @property
    def has_several_clients(self) -> bool:
        """Whether there are several API keys. Responses then reveal less about other clients."""
        return len(self.api_keys) > 1

    @field_validator("api_keys")
    @classmethod
    def _refuse_the_mask(cls, keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if any(key.get_secret_value() == str(key) for key in keys):
            raise ValueError("this is the mask that a printed config shows; put the key there")
        return keys


class Config(_Section):
    """The whole config of a pool. An invalid value raises a `ConfigError` that names its key."""

    model: str = Field(min_length=1)
    processor: dict[str, Any] = {}
    encoder: EncoderConfig = EncoderConfig()
    preprocessor: PreprocessorConfig = PreprocessorConfig()
    router: RouterConfig = RouterConfig()
    cache: CacheConfig = CacheConfig()
    engine: EngineConfig = EngineConfig()
    media: MediaConfig = MediaConfig()
    server: ServerConfig = ServerConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    name: str = Field(default="default", min_length=1)
    wait_for_nodes_s: float = Field(default=0, ge=0)

    def __init__(self, /, **data: Any) -> None:
        try:
            super().__init__(**data)
        except ValidationError as error:
            raise ConfigError(explain(error, Config)) from None

    @model_validator(mode="before")
    @classmethod
    def _take_own_keys_from_engine_args(cls, data: Any) -> Any:
        match data:
            case {"engine": {"args": Mapping() as args} as engine}:
                data = {**data, "engine": {**engine, "args": {}}}
                return put_options(data, args, override=False)
        return data

    @model_validator(mode="after")
    def _engines_need_an_encoder(self) -> Self:
        if self.encoder.replicas == 0 and self.engine.replicas != 0:
            raise ValueError("encoder.replicas is 0, so engine.replicas must be 0 too")
        return self

    @model_validator(mode="after")
    def _engines_have_only_the_models_tower(self) -> Self:
        if self.router.encode_on == "engines" and self.encoder.backend != "vllm":
            cause = f"engines have only the model's own tower, not that of {self.encoder.backend}"
            raise ValueError(f"router.encode_on is engines, but {cause}")
        return self

    @model_validator(mode="after")
    def _only_engines_adapt_the_tower(self) -> Self:
        if self.engine.adapts_tower and not self.engines_may_encode:
            raise ValueError(
                f"engine.args.{Flag.ENABLE_TOWER_LORA}: only an engine's own tower takes adapters, "
                "so encoder.backend must be vllm, and router.encode_on must be auto or engines"
            )
        return self

    @property
    def engines_may_encode(self) -> bool:
        """Whether engines may run their own towers, which must be the same as the encoders'."""
        return self.encoder.backend == "vllm" and self.router.encode_on != "encoders"

    @property
    def served_model_name(self) -> str:
        """The name that clients give as their request's `model`."""
        names = self.engine.args.get(Flag.SERVED_MODEL_NAME) or self.model
        return names if isinstance(names, str) else names[0]

    @classmethod
    def load(cls, source: "ConfigSource") -> "Config":
        """Build a config from a YAML file, a mapping, or just a model's name or folder."""
        if isinstance(source, Config):
            return source
        if isinstance(source, Mapping):
            return cls(**{str(key): value for key, value in source.items()})
        path = Path(source)
        if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
            return cls(model=os.fspath(source))
        try:
            return cls.load(read_yaml(path))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """A copy with these options of `vllm serve` applied, each to the config key it maps to."""
        return type(self)(**put_options(self.model_dump(), options, override=True))

    def with_keys(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values, each under its dotted key, such as `cache.max_size`."""
        data = self.model_dump()
        for key, value in values.items():
            *sections, name = key.split(".")
            if sections == ["engine", "args"]:
                data = put_options(data, {name: value}, override=True)
                continue
            section = data
            for step in sections:
                if not isinstance(section := section.setdefault(step, {}), dict):
                    raise ConfigError(f"{key}: {step} has a value, and no keys under it")
            section[name] = value
        return type(self)(**data)

    def with_keys_from(self, environment: Mapping[str, str]) -> Self:
        """Take the API key from the environment, unless the config has one."""
        if self.server.api_keys:
            return self
        return self.with_options({Flag.API_KEY: api_key_in(environment)})

    def with_engine_args(self, **args: Any) -> Self:
        engine = self.engine.model_copy(update={"args": self.engine.args | args})
        return self.model_copy(update={"engine": engine})


ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str]
