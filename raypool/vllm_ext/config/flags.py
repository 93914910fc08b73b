"""A command line of `vllm serve`, as the options that a YAML file would hold."""

import json
from argparse import SUPPRESS
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from raypool.errors import ConfigError, suggestion
from raypool.vllm_ext.config.args import serve_parser
from raypool.vllm_ext.errors import translated


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """Only what the words set. vLLM's parser reads every spelling, but converts nothing yet."""
    parser = serve_parser()
    is_text = {action.dest: action.type is str for action in parser._actions}
    for action in parser._actions:
        action.default, action.type, action.choices = SUPPRESS, None, None
    try:
        options = vars(parser.parse_args([*words]))
    except ConfigError as error:
        cause = str(error).removeprefix("engine.args: ")
        unknown = cause.removeprefix("unrecognized arguments: ").split()[0].partition("=")[0]
        raise ConfigError(cause + suggestion(unknown, parser._option_string_actions, 0.8)) from None
    except (OSError, ValueError, IndexError, AttributeError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read the flags: {error}") from None
    return {name: v if is_text.get(name) else _value(v) for name, v in options.items()}


def _value(word: Any) -> Any:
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
