"""Creates the backend that `encoder.backend` names. Built-ins are heavy, so they import lazily."""

import inspect
from pkgutil import resolve_name
from typing import Any

from raypool.config import Config
from raypool.encoders.base import EncoderBackend
from raypool.errors import ConfigError, describe, suggestion
from raypool.protocol.pool import ResolvedModel

_BUILTIN = {
    "vllm": "raypool.encoders.vllm.backend:VllmBackend",
    "transformers": "raypool.encoders.transformers_backend:TransformersBackend",
    "embeddings": "raypool.encoders.embeddings_backend:EmbeddingsBackend",
}


def resolve(config: Config) -> ResolvedModel:
    """Resolve the config's model as this machine sees it, for the config's backend."""
    from raypool.vllm_compat import identity

    return identity.resolve(config, backend_class(config).uses_model_processor)


def create_backend(resolved: ResolvedModel) -> EncoderBackend:
    config = resolved.config
    return backend_class(config)(config.model, **backend_arguments(resolved))


def backend_arguments(resolved: ResolvedModel) -> dict[str, Any]:
    """The keyword arguments of the config's backend. Raises if it would not take or use one."""
    config = resolved.config
    kind, options = backend_class(config), config.encoder.options
    supplied = kind.arguments_from_pool(config, resolved.width)
    if config.processor and not (kind.uses_model_processor or "processor" in supplied):
        name = config.encoder.backend
        raise ConfigError(f"processor: the {name} backend does not use it; see encoder.options")
    _check_options(kind, options, supplied)
    return dict(**options, **supplied)


def backend_class(config: Config) -> type[EncoderBackend]:
    path = _BUILTIN.get(config.encoder.backend, config.encoder.backend)
    try:
        kind = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"encoder.backend: cannot import {path}: {describe(error)}") from error
    if not (isinstance(kind, type) and issubclass(kind, EncoderBackend)):
        raise ConfigError(f"encoder.backend: {path} is not a subclass of raypool.EncoderBackend")
    return kind


def _check_options(kind: type, options: dict[str, Any], supplied: dict[str, Any]) -> None:
    _, *parameters = inspect.signature(kind).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters if parameter.name not in supplied]
    for name in options:
        if name not in known:
            hint = suggestion(name, known) or f"; it takes {', '.join(known) or 'none'}"
            raise ConfigError(f"encoder.options.{name}: not an option of this backend{hint}")
