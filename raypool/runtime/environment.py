"""How an actor's process starts: its variables, and whether it is forked."""

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from raypool.config import Config
from raypool.errors import ConfigError
from raypool.runtime import fork_client
from raypool.vllm_compat.names import Flag, Variable

# By default an idle OpenMP thread spins for milliseconds, which triples the step time of an engine
# beside a tower. A spin of some microseconds still bridges the gaps between a step's operators.
_WAITING = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "1000"}
_ENV_DEFAULTS = {
    Variable.LOGGING_LEVEL: "WARNING",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # An engine never spans nodes, so its processes need no outside address.
    Variable.HOST_IP: "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

_VLLM_SWITCHES = (Variable.RESPONSES_STORE, Variable.RUNTIME_LORA)


def actor_env() -> dict[str, str]:
    """The environment variables of every actor: defaults, except where the user has set one."""
    names = (*_ENV_DEFAULTS, *_WAITING, "RAYPOOL_CACHE_DIR", "CUDA_MPS_PIPE_DIRECTORY")
    given = {name: os.environ[name] for name in names if name in os.environ}
    waiting = {} if given.keys() & _WAITING.keys() else _WAITING
    return _ENV_DEFAULTS | waiting | given | trainers_env()


def trainers_env() -> dict[str, str]:
    """vLLM's variables for weight updates, copied from this process for actors on any node."""
    names = Variable.FOR_TRAINERS
    return {name: os.environ[name] for name in names if name in os.environ}


def passing_on() -> dict[str, Any]:
    """Ray's options for an actor that only passes `trainers_env` on to the actors it starts."""
    return {"runtime_env": {"env_vars": env}} if (env := trainers_env()) else {}


def tower_env() -> dict[str, str]:
    """Turn on huge pages. Without them, page faults take a tenth of a batch's time on CPU."""
    return {"THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "1")}


@dataclass(frozen=True)
class Forks:
    """How to reach the fork server (`supervisor/fork_server.py`) on this machine."""

    command: str
    env: dict[str, str]
    """The server's `actor_env`. Some variables are read on import, so a forked worker needs the
    same."""


def runtime_env(env: Mapping[str, str], forks: Forks | None) -> dict[str, Any]:
    """Ray's `runtime_env` for a worker with these variables, which is forked if they allow it."""
    if forks and forks.env.items() <= env.items():
        return {"env_vars": dict(env), "py_executable": forks.command}
    return {"env_vars": dict(env)}


@contextmanager
def fork_server() -> Iterator[Forks | None]:
    """Run a fork server for the length of the block, unless RAYPOOL_FORK_SERVER is 0.

    This does not wait for the server's imports. Until they are done, fork clients wait in the
    socket's queue.
    """
    if os.environ.get("RAYPOOL_FORK_SERVER") == "0":
        yield None
        return
    name, env = f"raypool-{uuid4().hex}", actor_env()
    # Use the import path of Ray's workers. PYTHONPATH may have been set since this process began.
    paths = *sys.path[:1], *filter(None, [os.environ.get("PYTHONPATH")]), *sys.path[1:]
    own = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=1024) as listening:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "raypool.supervisor.fork_server", str(listening.fileno())],
            env={**os.environ, **env, **tower_env(), **own},
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[listening.fileno()],
            start_new_session=True,  # Ctrl-C is for this process, which then drains the pool
        )
    with server:
        try:
            yield Forks(shlex.join([sys.executable, "-IS", fork_client.__file__, name]), env)
        finally:
            server.kill()


def frontend_env(config: Config) -> dict[str, str]:
    env = actor_env() | {name: os.environ[name] for name in _VLLM_SWITCHES if name in os.environ}
    # Bodies are parsed on many threads, and glibc would keep each thread's peak memory.
    env["MALLOC_ARENA_MAX"] = os.environ.get("MALLOC_ARENA_MAX", "2")
    if config.engine.args.get(Flag.ENABLE_LOG_REQUESTS):
        env[Variable.LOGGING_LEVEL] = os.environ.get(Variable.LOGGING_LEVEL, "INFO")
    return env


def with_store_rule(config: Config) -> Config:
    """Allow only one front end if vLLM stores responses, as it keeps them in that one's memory."""
    if os.environ.get(Variable.RESPONSES_STORE, "0") == "0":
        return config
    if (config.server.replicas or 1) > 1:
        raise ConfigError(
            f"{Variable.RESPONSES_STORE} keeps responses in one front end's memory, "
            "so server.replicas must be 1"
        )
    return config.model_copy(update={"server": config.server.model_copy(update={"replicas": 1})})
