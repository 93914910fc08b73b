"""A command line of `vllm serve`, as the options that a YAML file would hold."""

import json
from argparse import SUPPRESS, Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import yaml
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.models.protocol import LoRAModulePath

from raypool.errors import ConfigError, suggestion
from raypool.vllm_compat.args import serve_parser
from raypool.vllm_compat.errors import translated

_UNKNOWN = "unrecognized arguments: "


def parse_flags(
    words: Sequence[str], own_flags: Iterable[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Only what the words set, and a complaint for each word that vLLM does not know.

    vLLM's parser reads every spelling, but converts nothing yet. A misspelt flag may have been
    meant for one of the command's `own_flags`.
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
    if isinstance(word, list):  # `--lora-modules` builds its records even so
        return [asdict(each) if isinstance(each, LoRAModulePath) else each for each in word]
    try:
        value = json.loads(word)
    except (TypeError, ValueError):
        return word
    return value if isinstance(value, dict | list) or str(value) == word else word


def check_chat_params(params: Mapping[str, Any]) -> None:
    """Before a job starts, as every row would fail on them, or vLLM would ignore a misspelling."""
    known = ChatCompletionRequest.model_fields.keys() - {"messages", "stream"}
    for name in params.keys() - known:
        raise ConfigError(f"{name} is no field of a chat request{suggestion(name, known)}")
    with translated():
        ChatCompletionRequest(messages=[{"role": "user", "content": ""}], **params)
