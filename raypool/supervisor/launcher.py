"""Creates a pool's actors on Ray, and ends them."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayError

from raypool.config import Config
from raypool.encoders.actor import Encoder
from raypool.encoders.preprocessor import Preprocessor
from raypool.engine.actor import Engine
from raypool.errors import RaypoolError, StartupError
from raypool.protocol.status import Process
from raypool.router.actor import RouterActor
from raypool.runtime.actor import Actor, kill_process
from raypool.runtime.calls import call
from raypool.runtime.environment import Forks, actor_env, runtime_env, tower_env
from raypool.supervisor.policy.placement import Placement, PoolPlacement

ROLES: dict[str, type[Actor]] = {
    "router": RouterActor,
    "preprocessor": Preprocessor,
    "encoder": Encoder,
    "engine": Engine,
}
_SCHEDULING_TIMEOUT_S = 120
_CLOSE_TIMEOUT_S = 10
ACTOR_OPTIONS: dict[str, Any] = {
    # Reserved CPUs would keep a pool off a small machine and starve the tasks beside it.
    "num_cpus": 0,
    "enable_task_events": False,  # a record in Ray's dashboard for each of many tiny calls
    # Ray admits 1,000 calls by default, and waiting requests would then shut out status calls.
    "max_concurrency": 100_000,
}


@dataclass(frozen=True)
class Listening:
    """How a pool serves HTTP by itself."""

    role: type[Actor]
    host: str
    port: int
    tls: dict[str, Any]
    env: dict[str, str]


@dataclass(frozen=True)
class Instance:
    name: str
    actor: ActorHandle
    process: Process


@dataclass
class Launcher:
    listening: Listening | None = None
    forks: Forks | None = None
    has_users_tower: bool = False
    router: Instance = field(init=False)
    preprocessors: list[Instance] = field(default_factory=list)
    encoders: list[Instance] = field(default_factory=list)
    engines: list[Instance] = field(default_factory=list)
    listeners: list[Instance] = field(default_factory=list)
    _actors: dict[ActorHandle, Process | None] = field(default_factory=dict)
    _engines_have_peers: bool = False
    """Whether programs on other nodes connect to the engines, for KV transfer or KV events."""

    async def create(self, whole: PoolPlacement, config: Config | None = None) -> None:
        """Every actor gets its process and its devices. None has loaded anything yet.

        With the config, those that hold the model begin their imports, as they take longest.
        """
        args = config.engine.args if config else {}
        self._engines_have_peers = any(map(args.get, ("kv_transfer_config", "kv_events_config")))

        async def with_the_model() -> None:
            self.engines = await self._create("engine", whole.engines)
            self.encoders = await self._create("encoder", whole.encoders)
            for instance in (*self.engines, *self.encoders) if config else ():
                instance.actor.import_early.remote(config)

        _, self.preprocessors, (self.router,), self.listeners = await asyncio.gather(
            with_the_model(),
            self._create("preprocessor", whole.preprocessors),
            self._create("router", (whole.router,)),
            self._create("listener", whole.listeners),
        )

    async def _create(self, role: str, placements: tuple[Placement, ...]) -> list[Instance]:
        instances = (
            self.launch(self.class_of(role), f"{role} {i}", at) for i, at in enumerate(placements)
        )
        return await asyncio.gather(*instances)

    def class_of(self, role: str) -> type[Actor]:
        return self.listening.role if self.listening and role == "listener" else ROLES[role]

    async def launch(
        self, role: type[Actor], name: str, placement: Placement, host: Instance | None = None
    ) -> Instance:
        """`host` is the engine whose GPU it shares, if that is no longer the one first launched."""
        listening = self.listening
        env = {**listening.env} if listening and role is listening.role else actor_env()
        # Each of an engine's ranks loads with its GPU's share of the cores. Ray would give it one.
        threads = placement.threads or max(1, placement.node.cpus // placement.node.gpus)
        env["OMP_NUM_THREADS"] = str(threads)
        if role is Engine and self._engines_have_peers:
            del env["VLLM_HOST_IP"]  # so vLLM advertises its own node's address, and not this one's
        if role is Encoder:
            env |= tower_env()
        if placement.beside is not None:
            # Ray cannot lend part of a GPU that the engine holds whole, so it is named directly.
            engine, gpu = placement.beside
            env["CUDA_VISIBLE_DEVICES"] = (host or self.engines[engine]).process.gpus[gpu]
            env["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        actor = ray.remote(
            num_gpus=placement.gpus,
            label_selector={"ray.io/node-id": placement.node.id},
            runtime_env=runtime_env(env, self._forks_for(role, placement)),
            **ACTOR_OPTIONS,
        )(role).remote()
        self._actors[actor] = None
        try:
            async with asyncio.timeout(_SCHEDULING_TIMEOUT_S):
                self._actors[actor] = process = await call(actor.process.remote(), name)
                return Instance(name, actor, process)
        except BaseException as error:
            self.kill(actor)
            if not isinstance(error, TimeoutError):
                raise
            raise StartupError(
                f"Ray did not schedule {name} ({placement}) within {_SCHEDULING_TIMEOUT_S} s; "
                "another job may have taken those resources, see `ray status`"
            ) from None

    def _forks_for(self, role: type[Actor], placement: Placement) -> Forks | None:
        if placement.gpus or placement.beside is not None:  # vLLM looks at them as it is imported
            return None
        if role is Encoder and self.has_users_tower:  # NumPy would keep the server's one thread
            return None
        return None if role is RouterActor else self.forks

    def kill(self, actor: ActorHandle) -> None:
        self._actors.pop(actor, None)
        ray.kill(actor)

    async def dismiss(self, actor: ActorHandle) -> None:
        """It gets a moment to end its child processes in order."""
        try:
            await asyncio.wait_for(actor.close.remote(), _CLOSE_TIMEOUT_S)
        except (ActorUnavailableError, TimeoutError):  # frozen, perhaps, and holding a GPU
            if process := self._actors.get(actor):
                with contextlib.suppress(RaypoolError, TimeoutError):
                    await asyncio.wait_for(kill_process(process), _CLOSE_TIMEOUT_S)
        except RayError:
            pass
        finally:
            self.kill(actor)

    async def stop(self) -> None:
        await asyncio.gather(*map(self.dismiss, self._actors))
