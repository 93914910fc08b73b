"""Maps the options and environment variables of `vllm serve` to a config's keys."""

import json
import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from raypool.vllm_compat.names import Flag, Variable

_LORA_FIELDS = {"name", "path", "base_model_name", "is_3d_lora_weight"}

# The options of `vllm serve` that map to raypool's own config keys, and not to `engine.args`.
_OWN_KEYS = {
    Flag.ALLOWED_LOCAL_MEDIA_PATH: ("media", "allowed_paths"),
    Flag.ALLOWED_MEDIA_DOMAINS: ("media", "allowed_domains"),
    Flag.API_KEY: ("server", "api_keys"),
    Flag.DATA_PARALLEL_SIZE: ("engine", "replicas"),
    Flag.MM_PROCESSOR_KWARGS: ("processor",),
}


def api_key_in(environment: Mapping[str, str]) -> str | None:
    """The API key in raypool's environment variable, or else in vLLM's.

    vLLM's variable counts so that a server that moves to raypool does not silently lose its key.
    """
    return environment.get("RAYPOOL_API_KEY") or environment.get(Variable.API_KEY)


def lora_module(given: Any) -> dict[str, Any]:
    """Parse one entry of `--lora-modules`, in any of its forms, into a dict of its fields."""
    try:
        fields = given
        if isinstance(given, str) and given.lstrip().startswith("{"):
            fields = json.loads(given)
        elif isinstance(given, str):
            fields = dict(zip(("name", "path"), given.split("=", 1), strict=True))
        if not _LORA_FIELDS >= {**fields}.keys() >= {"name", "path"}:
            raise ValueError
        return {**fields, "path": os.fspath(fields["path"])}
    except (TypeError, ValueError):
        cause = f"lora_modules takes NAME=PATH, or the fields name and path; got {given!r}"
        raise ValueError(cause) from None


def option_name(spelling: object) -> str:
    return str(spelling).lstrip("-").replace("-", "_")


def put_options(data: dict[str, Any], options: Mapping[str, Any], override: bool) -> Any:
    """A copy of a config's `data` with each option under the key that it maps to."""

    def put(section: Any, name: str, *rest: str) -> Any:
        if not isinstance(section, Mapping | BaseModel | None):
            return section  # validation names this mistake
        section = dict(section or {})
        if rest:
            return section | {name: put(section.get(name), *rest)}
        if not override and section.get(name, value) != value:
            raise ValueError(f"engine.args.{option} contradicts {'.'.join(path)}; set only one")
        return section | {name: value}

    for option, value in ((option_name(name), value) for name, value in options.items()):
        path = _OWN_KEYS.get(option, ("engine", "args", option))
        # vLLM uses `None` and "" for an option that is not set.
        if option not in _OWN_KEYS or value not in (None, ""):
            data = put(data, *path)
    return data
