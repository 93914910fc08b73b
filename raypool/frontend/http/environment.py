"""The environment of a process that serves HTTP, which follows that of the one that starts it."""

import os

from raypool.config import Config
from raypool.errors import ConfigError
from raypool.runtime.environment import actor_env

_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
_VLLM_SWITCHES = (_STORE, "VLLM_ALLOW_RUNTIME_LORA_UPDATING")


def frontend_env(config: Config) -> dict[str, str]:
    env = actor_env() | {name: os.environ[name] for name in _VLLM_SWITCHES if name in os.environ}
    # Bodies are parsed on many threads, and glibc would keep each thread's own peak of them.
    env["MALLOC_ARENA_MAX"] = os.environ.get("MALLOC_ARENA_MAX", "2")
    if config.engine.args.get("enable_log_requests"):
        env["VLLM_LOGGING_LEVEL"] = os.environ.get("VLLM_LOGGING_LEVEL", "INFO")
    return env


def with_store_rule(config: Config) -> Config:
    """vLLM keeps stored responses in one front end's memory."""
    if os.environ.get(_STORE, "0") == "0":
        return config
    if (config.server.replicas or 1) > 1:
        raise ConfigError(
            f"{_STORE} keeps responses in one front end's memory, so server.replicas must be 1"
        )
    return config.model_copy(update={"server": config.server.model_copy(update={"replicas": 1})})
