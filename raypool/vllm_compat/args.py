"""Turns raypool's config into vLLM's, through the parser of `vllm serve` itself."""

import json
import re
from argparse import Namespace, _AppendAction
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NoReturn

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from raypool.config import Config
from raypool.errors import ConfigError, suggestion
from raypool.protocol.training import Adapter
from raypool.vllm_compat.options import NO_EFFECT, refusal, refused_value

_LANGUAGE_MODEL_ONLY = {f.name for f in fields(ParallelConfig)} | {
    *("cpu_offload_gb", "kv_transfer_config", "speculative_config"),
    *("spec_method", "spec_model", "spec_tokens"),
    *("enable_lora", "enable_tower_connector_lora", "lora_modules"),
    *("enable_sleep_mode", "weight_transfer_config"),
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


def serve_parser() -> FlexibleArgumentParser:
    return make_arg_parser(_Parser())


def objections(options: Mapping[str, Any], parser: FlexibleArgumentParser) -> dict[str, str]:
    """Return each option that is refused or unknown, with the reason."""
    known, found = {action.dest for action in parser._actions} - {"help"}, {}
    for name, value in options.items():
        if (reason := refusal(name)) and not _is_default(value, parser.get_default(name)):
            found[name] = reason
        elif name not in known and name not in NO_EFFECT:
            hint = suggestion(name, (each for each in known if not refusal(each)))
            found[name] = f"not an option of `vllm serve`{hint}"
    return found


def serve_args(config: Config) -> Namespace:
    """What `vllm serve` would parse, had it been given the model and `engine.args`."""
    parser = serve_parser()
    if found := objections(config.engine.args, parser):
        raise ConfigError("\n".join(f"engine.args.{name}: {why}" for name, why in found.items()))

    given = {name: v for name, v in config.engine.args.items() if name not in NO_EFFECT}
    defaults = _CPU_DEFAULTS if current_platform.is_cpu() else {}
    options = {"use_tqdm_on_load": False, **defaults, **given}
    args = parser.parse_args([word for item in options.items() for word in _words(parser, *item)])
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"engine.args: {error}") from None
    if cause := refused_value(args):
        raise ConfigError(f"engine.args.{cause}")
    if not current_platform.is_sleep_mode_available():  # as in a front end on a node without a GPU
        args.enable_sleep_mode = False
    args.model = config.model
    args.mm_processor_kwargs = config.processor or None
    args.mm_processor_cache_gb = 0
    # vLLM would keep each query in one engine, and that engine dies if a document finds none.
    args.enable_flash_late_interaction = False
    if config.encoder.backend != "vllm":  # the other backends take only images
        args.limit_mm_per_prompt = {**args.limit_mm_per_prompt, "video": 0, "audio": 0}
    return args


def stock_flags(config: Config) -> list[str]:
    """Return the flags with which `vllm serve` runs the model as this config's engines do."""
    defaults, parser = _CPU_DEFAULTS if current_platform.is_cpu() else {}, serve_parser()
    options = {**defaults, **config.engine.args, "mm_processor_kwargs": config.processor or None}
    return [word for item in options.items() for word in _words(parser, *item)]


def _is_default(value: object, default: object) -> bool:
    return value is None or (value is False and not default) or value == default


def _words(parser: FlexibleArgumentParser, name: str, value: Any) -> Iterator[str]:
    flag, actions = name.replace("_", "-"), parser._option_string_actions
    if isinstance(value, bool) and actions[f"--{flag}"].nargs == 0:
        if value or f"--no-{flag}" in actions:  # a switch without a negation is off by default
            yield f"--{flag}" if value else f"--no-{flag}"
    elif value is True and actions[f"--{flag}"].nargs == "?":
        yield f"--{flag}"
    elif isinstance(value, list) and actions[f"--{flag}"].nargs in ("+", "*"):
        yield from (f"--{flag}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in value))
    elif isinstance(value, list) and isinstance(actions[f"--{flag}"], _AppendAction):
        yield from (f"--{flag}={item}" for item in value)
    elif value is not None:
        yield f"--{flag}={json.dumps(value) if isinstance(value, dict | list) else value}"


def model_config(config: Config) -> ModelConfig:
    """Build a `ModelConfig`, which is enough for tokenizers and processors, on any machine."""
    return AsyncEngineArgs.from_cli_args(serve_args(config)).create_model_config()


def lora_request(adapter: Adapter) -> LoRARequest:
    return LoRARequest(
        adapter.name,
        adapter.id,
        adapter.path,
        adapter.base_model_name,
        is_3d_lora_weight=adapter.is_3d_lora_weight,
    )


def frontend_config(args: Namespace) -> VllmConfig:
    """Build a front end's config. As in vLLM's render server, it needs no particular device."""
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
    """Build an encoder's config: the same model on one device, without its language model."""
    args = {k: v for k, v in config.engine.args.items() if k not in _LANGUAGE_MODEL_ONLY}
    alone = config.model_copy(update={"engine": config.engine.model_copy(update={"args": args})})
    # vLLM sizes the tower's buckets from this value. Small prefill chunks should not shrink them.
    tokens = serve_args(alone).max_num_batched_tokens
    vllm_config = engine_config(
        alone, enforce_eager=True, max_num_batched_tokens=tokens and max(tokens, _MIN_TOWER_BATCH)
    )
    # Set last, because vLLM refuses it for an engine on CPU.
    vllm_config.model_config.multimodal_config.mm_encoder_only = True
    return vllm_config
