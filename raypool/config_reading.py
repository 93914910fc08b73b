"""Reads a config's YAML file, and says in plain words what is wrong with a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from raypool.errors import ConfigError, suggestion


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        data = yaml.load(path.read_bytes(), _StrictLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(str(getattr(error, "strerror", None) or error)) from None
    if not isinstance(data, dict):
        raise ConfigError("expected keys and values, such as 'model: NAME'")
    return data


def read_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`, and read the value as it would be read in a file."""
    key, has_value, value = text.partition("=")
    if not (key.strip() and has_value):
        raise ConfigError(f"expected KEY=VALUE, such as cache.max_size=8GiB; got {text!r:.80}")
    try:
        return key.strip(), yaml.load(value, _StrictLoader)
    except yaml.YAMLError as error:
        cause = getattr(error, "problem", None) or "it is not YAML"
        raise ConfigError(f"{key}: {cause}; put quotes around a value that is text") from None


def explain(failure: ValidationError, root: type[BaseModel]) -> str:
    """A line for each mistake, which names its key. `root` is the model of the whole config."""
    return "\n".join(_explain_one(error, root) for error in failure.errors())


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, whose first value PyYAML would silently drop."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise ConfigError(f"line {key.start_mark.line + 1}: {key.value!r} is set twice")
        return super().construct_mapping(node, deep)


def _explain_one(error: Mapping[str, Any], root: type[BaseModel]) -> str:
    where = ".".join(map(str, error["loc"]))
    match error["type"]:
        case "missing":
            return f"{where}: this key is required"
        case "extra_forbidden":
            return f"{where}: unknown key{_nearest_key(root, *error['loc'])}"
        case "value_error":
            return f"{where}: {error['ctx']['error']}".removeprefix(": ")
        case "model_type":
            return f"{where}: expected keys and values, got {error['input']!r}"
    # The words that the key accepts are the quoted ones in pydantic's message, and often `auto`.
    words = [*error["msg"].split("'")[1::2], "auto"]
    value = "a secret" if "api_keys" in error["loc"] else error["input"]
    hint = suggestion(value, set(words) - {value}) if isinstance(value, str) else ""
    return f"{where}: {error['msg']}, got {value!r}{hint}"


def _nearest_key(root: type[BaseModel], *path: str) -> str:
    section: Any = root
    for name in path[:-1]:
        section = section.model_fields[name].annotation
    keys = section.model_fields
    return suggestion(path[-1], keys) or f"; the keys here are {', '.join(keys)}"
