"""From raypool's config to vLLM's, through the parser of `vllm serve` itself."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NoReturn

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import (
    BaseFrontendArgs,
    FrontendArgs,
    make_arg_parser,
    validate_parsed_serve_args,
)
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from raypool.config import Config
from raypool.errors import ConfigError, suggestion

_HTTP_SERVER = {f.name for f in fields(FrontendArgs)} - {f.name for f in fields(BaseFrontendArgs)}
_REFUSED = {
    name: reason
    for reason, names in {
        "it configures vLLM's own HTTP server, which raypool does not run": (
            *_HTTP_SERVER,
            *("enable_scale_out", "enable_server_load_tracking", "enable_tokenizer_info_endpoint"),
            "max_tokenize_tokens",
            *("api_server_count", "config", "grpc", "headless", "sse_keep_alive_interval"),
        ),
        "raypool sets it, to pass rows to the engine": (
            *("distributed_executor_backend", "ec_transfer_config", "language_model_only"),
            *("mm_encoder_only", "mm_processor_cache_gb", "skip_mm_profiling", "worker_cls"),
        ),
        "raypool does not support it": (
            *("enable_lora", "enable_mm_embeds", "enable_prompt_embeds", "lora_modules"),
            *("media_io_kwargs", "skip_tokenizer_init", "tokens_only", "trust_request_mm_kwargs"),
        ),
        "use the top-level key `model`": ("model", "model_tag"),
        "use the top-level key `processor`": ("mm_processor_kwargs",),
        "use `engine.replicas`": ("data_parallel_size",),
        "use `media.allowed_paths`": ("allowed_local_media_path",),
        "use `media.allowed_domains`": ("allowed_media_domains",),
    }.items()
    for name in names
}
_LANGUAGE_MODEL_ONLY = {f.name for f in fields(ParallelConfig)} | {
    *("cpu_offload_gb", "kv_transfer_config", "speculative_config"),
}
_MIN_TOWER_BATCH = 2048
_CPU_DEFAULTS = {
    # Most CPUs emulate bfloat16, at a ninth of float32's speed.
    "dtype": "float32",
    "enforce_eager": True,
    # vLLM would otherwise take nine tenths of the machine's memory for each engine.
    "kv_cache_memory_bytes": 1 << 30,
}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ""
        if choice := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            hint = suggestion(choice[1], re.findall(r"[^', ]+", choice[2]))
        raise ConfigError(f"engine.args: {message}{hint}")


def serve_args(config: Config) -> Namespace:
    """What `vllm serve` would parse, had it been given the model and `engine.args`."""
    parser = make_arg_parser(_Parser())
    known = {action.dest for action in parser._actions} - {"help"}
    for name in config.engine.args:
        if name in _REFUSED:
            raise ConfigError(f"engine.args.{name}: {_REFUSED[name]}")
        if name not in known:
            hint = suggestion(name, known - _REFUSED.keys())
            raise ConfigError(f"engine.args.{name}: not an option of `vllm serve`{hint}")

    defaults = _CPU_DEFAULTS if current_platform.is_cpu() else {}
    options = {"use_tqdm_on_load": False, **defaults, **config.engine.args}
    args = parser.parse_args([word for item in options.items() for word in _words(parser, *item)])
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"engine.args: {error}") from None
    args.model = config.model
    args.mm_processor_kwargs = config.processor or None
    args.mm_processor_cache_gb = 0
    # The image limit stays above 0: at 0, some models quietly change their language side too.
    args.limit_mm_per_prompt = {**args.limit_mm_per_prompt, "video": 0, "audio": 0}
    return args


def _words(parser: FlexibleArgumentParser, name: str, value: Any) -> Iterator[str]:
    flag, actions = name.replace("_", "-"), parser._option_string_actions
    if isinstance(value, bool) and actions[f"--{flag}"].nargs == 0:
        if value or f"--no-{flag}" in actions:  # a switch without a negation is off by default
            yield f"--{flag}" if value else f"--no-{flag}"
    elif isinstance(value, list):
        yield from (f"--{flag}", *map(str, value))
    elif value is not None:
        yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def model_config(config: Config) -> ModelConfig:
    """Enough for tokenizers and processors, on any machine."""
    return AsyncEngineArgs.from_cli_args(serve_args(config)).create_model_config()


def frontend_config(args: Namespace) -> VllmConfig:
    """As in vLLM's own render server, nothing in it needs the engine's kind of device."""
    engine_args = AsyncEngineArgs.from_cli_args(args)
    model = engine_args.create_model_config()
    model.quantization = None
    structured_outputs = engine_args.create_structured_outputs_config()
    return VllmConfig(model_config=model, structured_outputs_config=structured_outputs)


def engine_config(config: Config, **overrides: Any) -> VllmConfig:
    args = Namespace(**vars(serve_args(config)) | overrides)
    # Inside an actor, vLLM would choose its Ray executor and ask for the GPUs again.
    args.distributed_executor_backend = "mp" if config.engine.gpus > 1 else "uni"
    # The context selects `vllm serve`'s batch sizes over the offline ones.
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)


def tower_config(config: Config) -> VllmConfig:
    """The same model on one device, without its language model."""
    args = {k: v for k, v in config.engine.args.items() if k not in _LANGUAGE_MODEL_ONLY}
    alone = config.model_copy(update={"engine": config.engine.model_copy(update={"args": args})})
    # vLLM sizes the tower's ladder from this. Small prefill chunks are no reason for a short one.
    tokens = serve_args(alone).max_num_batched_tokens
    vllm_config = engine_config(
        alone, enforce_eager=True, max_num_batched_tokens=tokens and max(tokens, _MIN_TOWER_BATCH)
    )
    # Set last, because vLLM refuses it for an engine on CPU.
    vllm_config.model_config.multimodal_config.mm_encoder_only = True
    return vllm_config
