"""From `encoder.backend` to an instance."""

from pkgutil import resolve_name

from raypool.config import Config
from raypool.encoders.base import EncoderBackend
from raypool.errors import ConfigError, describe


def create_backend(config: Config) -> EncoderBackend:
    name, options = config.encoder.backend, config.encoder.options
    if name == "vllm":
        if options:
            raise ConfigError("encoder.options: the vllm backend takes none; see `processor`")
        from raypool.encoders.vllm_backend import VllmBackend  # importing vLLM takes seconds

        return VllmBackend(config.model, config=config)
    try:
        backend = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"encoder.backend: cannot import {name}: {describe(error)}") from error
    if not (isinstance(backend, type) and issubclass(backend, EncoderBackend)):
        raise ConfigError(f"encoder.backend: {name} is not a subclass of raypool.EncoderBackend")
    return backend(config.model, **options)
