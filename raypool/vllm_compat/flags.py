"""Parses the flags of `vllm serve` into a config's options, and checks a job's parameters."""

import json
from argparse import SUPPRESS, Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import yaml
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.entrypoints.pooling.embed.protocol import EmbeddingChatRequest

from raypool.errors import ConfigError, suggestion
from raypool.vllm_compat.args import serve_parser
from raypool.vllm_compat.errors import translated

_UNKNOWN = "unrecognized arguments: "


def parse_flags(
    words: Sequence[str], own_flags: Iterable[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Return the options that the words set, and an error message for each unknown word.

    vLLM's parser reads every spelling of a flag, but its defaults and conversions are turned off.
    `own_flags` are the command's other flags, which may be suggested for a misspelt word.
    """
    parser = serve_parser()
    is_text = {action.dest: action.type is str for action in parser._actions}
    for action in parser._actions:
        action.default, action.type, action.choices = SUPPRESS, None, None
    options, unknown = Namespace(), []
    try:
        parser.parse_args([*words], options)
    except ConfigError as error:
        cause = str(error).removeprefix("engine.args: ")
        if not cause.startswith(_UNKNOWN):
            raise ConfigError(cause) from None
        rest = cause.removeprefix(_UNKNOWN).split()
        unknown = [word.partition("=")[0] for word in rest if word.startswith("-")] or rest
    except (OSError, ValueError, IndexError, AttributeError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read the flags: {error}") from None
    known = [*parser._option_string_actions, *own_flags]
    return (
        {name: v if is_text.get(name) else _value(v) for name, v in vars(options).items()},
        [f"{_UNKNOWN}{word}{suggestion(word, known, 0.8)}" for word in unknown],
    )


def _value(word: Any) -> Any:
    if isinstance(word, list):  # `--lora-modules` builds its records even without conversions
        return [asdict(each) if isinstance(each, LoRAModulePath) else each for each in word]
    try:
        value = json.loads(word)
    except (TypeError, ValueError):
        return word
    return value if isinstance(value, dict | list) or str(value) == word else word


def check_chat_params(params: Mapping[str, Any]) -> None:
    """Raise if a job's chat parameters are invalid or unknown.

    This runs before the job starts. Otherwise every row would fail on an invalid value, and vLLM
    would ignore a misspelt name.
    """
    _check_fields(ChatCompletionRequest, params, "a chat request", {"stream"})


def check_vector_params(params: Mapping[str, Any]) -> None:
    """Raise if the parameters of a job that makes vectors are invalid or unknown."""
    on_the_wire = {"encoding_format", "embed_dtype", "endianness"}
    _check_fields(EmbeddingChatRequest, params, "a job's request for a vector", on_the_wire)


def _check_fields(kind: Any, params: Mapping[str, Any], what: str, own: set[str]) -> None:
    known = kind.model_fields.keys() - {"messages", *own}
    for name in params.keys() - known:
        raise ConfigError(f"{name} is not a field of {what}{suggestion(name, known)}")
    with translated():
        kind(messages=[{"role": "user", "content": ""}], **params)
