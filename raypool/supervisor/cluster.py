"""A pool's life on Ray: connect, start its supervisor, find it by name, and stop it."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raypool.config import Config
from raypool.errors import ConfigError, StartupError, UnavailableError
from raypool.runtime.calls import call, submit, unwrap
from raypool.runtime.environment import Forks, fork_server, passing_on
from raypool.runtime.private import join, start_embedded, stay_on_loopback
from raypool.storage.model_files import local_or_hub
from raypool.supervisor.actor import Supervisor
from raypool.supervisor.launcher import Listening
from raypool.vllm_compat.names import Flag, Variable

NAMESPACE = "raypool"
_STOP_TIMEOUT_S = 30
_LOOK_EVERY_S = 0.5

Progress: TypeAlias = Callable[[str], None]


@dataclass
class _Connection:
    """This process's connection to Ray, if it was made here."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    users: set[object] = field(default_factory=set)
    ending: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    forks: Forks | None = None

    def open(self, address: str | None, progress: Progress, is_for_pool: bool) -> None:
        progress(f"Connecting to Ray at {address}" if address else "Starting Ray")
        with contextlib.ExitStack() as stack:
            forks = None
            if not address and is_for_pool:  # the fork server imports vLLM while Ray starts
                stay_on_loopback()
                forks = stack.enter_context(fork_server())
            stack.callback(ray.shutdown)
            if address:
                try:
                    join(address, logging_level=logging.WARNING)
                except ConnectionError as error:
                    raise StartupError(f"cannot reach Ray at {address}: {error}") from None
            else:
                start_embedded(include_dashboard=False, logging_level=logging.WARNING)
            self.forks, self.ending = forks, stack.pop_all()

    def close(self) -> None:
        self.users.clear()
        self.forks = None
        self.ending.close()


_connection = _Connection()


def print_progress() -> Progress:
    """Return a callback that prints each line to stderr, prefixed with the elapsed seconds."""
    began = time.monotonic()
    return lambda line: print(f"[{time.monotonic() - began:4.0f} s] {line}", file=sys.stderr)


@contextlib.contextmanager
def connected(address: str | None, progress: Progress, is_for_pool: bool = True) -> Iterator[None]:
    """Use the caller's Ray, or the cluster at the address, or else an embedded one.

    A process has one connection. If it was made here, the last pool to leave ends it.
    """
    token = object()
    with _connection.lock:
        if not ray.is_initialized():
            _connection.close()  # the caller may have ended it
            _connection.open(address or os.environ.get("RAY_ADDRESS"), progress, is_for_pool)
            _connection.users.add(token)
        elif _connection.users:
            _connection.users.add(token)
    try:
        yield
    finally:
        with _connection.lock:
            if _connection.users == {token}:
                _connection.close()
            _connection.users.discard(token)


def forks() -> Forks | None:
    """The fork server, if any. Only an embedded Ray's workers are sure to use the same Python."""
    return _connection.forks


@contextlib.contextmanager
def running(
    config: Config, progress: Progress, listening: Listening | None = None
) -> Iterator[ActorHandle]:
    """Start a pool and yield its supervisor. If this process dies, Ray ends the pool with it."""
    config = as_started(config)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    try:
        supervisor = (
            ray.remote(Supervisor)
            .options(
                name=config.name,
                namespace=NAMESPACE,
                num_cpus=0,
                label_selector=here,
                enable_task_events=False,
                **passing_on(),
            )
            .remote()
        )
    except ValueError:
        raise ConfigError(
            f"name: a pool called {config.name!r} is already running; attach to it, "
            "or rename this one"
        ) from None
    try:
        try:
            for line in supervisor.start.remote(config, listening, forks()):
                progress(ray.get(line))
        except RayError as error:
            raise unwrap(error, "supervisor") from None
        yield supervisor
    finally:
        with contextlib.suppress(RayError):
            ray.get(supervisor.stop.remote(), timeout=_STOP_TIMEOUT_S)
        ray.kill(supervisor)


def as_started(config: Config) -> Config:
    """The config as the actors get it, with all that depends on this process filled in."""
    return _with_absolute_paths(_with_update_rule(config))


def _with_update_rule(config: Config) -> Config:
    """Resolve `engine.updatable: auto`, to true if any of vLLM's switches for trainers is on."""
    if config.engine.updatable is not None:
        return config
    is_dev_mode = os.environ.get(Variable.DEV_MODE, "0") != "0"
    updatable = is_dev_mode or any(map(config.engine.args.get, Flag.FOR_TRAINERS))
    engine = config.engine.model_copy(update={"updatable": updatable})
    return config.model_copy(update={"engine": engine})


def _with_absolute_paths(config: Config) -> Config:
    """Make the config's paths absolute, as actors may have another working directory."""
    args = config.engine.args
    paths = {name: str(args[name]) for name in Flag.PATHS if args.get(name)}
    found: dict[str, Any] = {}
    for name, path in paths.items():
        with contextlib.suppress(OSError):  # a template's text may be too long for a path
            found[name] = str(Path(path).absolute()) if Path(path).exists() else path
    if modules := args.get(Flag.LORA_MODULES):
        found[Flag.LORA_MODULES] = [each | {"path": local_or_hub(each["path"])} for each in modules]
    if (folder := Path(config.model).expanduser()).is_dir():
        names = [*dict.fromkeys((config.model, str(folder.resolve())))]
        found[Flag.SERVED_MODEL_NAME] = args.get(Flag.SERVED_MODEL_NAME) or names
        config = config.model_copy(update={"model": names[-1]})
    allowed = tuple(path.expanduser().absolute() for path in config.media.allowed_paths)
    media = config.media.model_copy(update={"allowed_paths": allowed})
    preload = tuple(
        p if "://" in p else str(Path(p).expanduser().absolute()) for p in config.cache.preload
    )
    cache = config.cache.model_copy(update={"preload": preload})
    return config.model_copy(update={"media": media, "cache": cache}).with_engine_args(**found)


def watch(supervisor: ActorHandle) -> NoReturn:
    """Block while the pool lives, and raise when it dies, so that this process can be restarted."""
    while True:
        time.sleep(1)
        try:
            ray.get(supervisor.unhealthy_reason.remote())
        except RayError as error:
            raise unwrap(error, "supervisor") from None


def drain(supervisor: ActorHandle) -> None:
    """Stop taking HTTP requests, and wait for the open ones to end."""
    with contextlib.suppress(RayError):
        ray.get(supervisor.drain.remote())


def find(name: str) -> ActorHandle:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        raise ConfigError(f"no pool called {name!r} is running on this cluster") from None


async def is_serving(supervisor: ActorHandle) -> bool:
    """Whether this pool has started, and has not begun to stop."""
    with contextlib.suppress(UnavailableError):
        return await call(submit(supervisor, Supervisor.is_serving), "supervisor")
    return False


async def find_serving(name: str, wait_s: float) -> ActorHandle:
    """Wait until a pool of this name serves, as after a redeploy, and return its supervisor."""
    deadline_s = time.monotonic() + wait_s
    while True:
        with contextlib.suppress(ConfigError):
            if await is_serving(supervisor := await asyncio.to_thread(find, name)):
                return supervisor
        if time.monotonic() >= deadline_s:
            raise UnavailableError(f"no pool called {name!r} has served for {wait_s:g} s")
        await asyncio.sleep(_LOOK_EVERY_S)
