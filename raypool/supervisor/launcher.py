"""Creates a pool's actors on Ray, and ends them."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayError

from raypool.config import Config
from raypool.encoders.model_actor import ModelActor
from raypool.errors import RaypoolError, StartupError
from raypool.protocol.status import Process
from raypool.runtime.actor import Actor, kill_process
from raypool.runtime.calls import call, submit
from raypool.runtime.environment import Forks, actor_env, runtime_env
from raypool.supervisor.policy.placement import Placement, PoolPlacement
from raypool.supervisor.roles import ENCODER, ENGINE, LISTENER, PREPROCESSOR, ROUTER, Role
from raypool.vllm_compat.names import Flag, Variable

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
    """The settings of the listeners. Those that serve only `Client`s have no port."""

    actor_class: type[Actor]
    env: dict[str, str]
    host: str = ""
    port: int = 0
    tls: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Instance:
    """An actor that has its process and its devices."""

    name: str
    actor: ActorHandle
    process: Process


class Launcher:
    """Starts actors' processes on their nodes and GPUs, and ends them."""

    def __init__(
        self, config: Config, listening: Listening | None = None, forks: Forks | None = None
    ) -> None:
        self._config, self.listening, self._forks = config, listening, forks
        self._actors: dict[ActorHandle, Process | None] = {}

    async def create(self, whole: PoolPlacement) -> dict[Role, list[tuple[Placement, Instance]]]:
        """Launch every actor of a pool. None has loaded anything yet."""
        launched: dict[Role, list[tuple[Placement, Instance]]] = {}

        async def launch_all(role: Role, placements: Sequence[Placement]) -> None:
            instances = await asyncio.gather(
                *(launch(role, *each) for each in enumerate(placements))
            )
            launched[role] = [*zip(placements, instances, strict=True)]

        async def launch(role: Role, index: int, placement: Placement) -> Instance:
            host = launched[ENGINE][placement.beside[0]][1] if placement.beside else None
            return await self.launch(role, f"{role.name} {index}", placement, host)

        async def with_the_model() -> None:
            await launch_all(ENGINE, whole.engines)  # first, as encoders may share their GPUs
            await launch_all(ENCODER, whole.encoders)
            for _, instance in (*launched[ENGINE], *launched[ENCODER]):  # they take the longest
                submit(instance.actor, ModelActor.import_early, self._config)

        await asyncio.gather(
            with_the_model(),
            launch_all(PREPROCESSOR, whole.preprocessors),
            launch_all(ROUTER, [whole.router]),
            launch_all(LISTENER, whole.listeners),
        )
        return launched

    async def launch(
        self, role: Role, name: str, placement: Placement, host: Instance | None = None
    ) -> Instance:
        """Launch one actor. `host` is the engine whose GPU it shares, if any."""
        actor_class, env = self._class_and_env(role)
        # An engine's rank loads with its GPU's share of the cores. Ray would give it one thread.
        threads = placement.threads or max(1, placement.node.cpus // placement.node.gpus)
        env["OMP_NUM_THREADS"] = str(threads)
        if placement.beside is not None:
            # Ray cannot lend part of a GPU that the engine holds whole, so it is named directly.
            assert host is not None
            env["CUDA_VISIBLE_DEVICES"] = host.process.gpus[placement.beside[1]]
            env["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
            env["CUDA_MPS_CLIENT_PRIORITY"] = "1"  # under MPS, below that of the engine's kernels
        # vLLM looks at the GPUs as it is imported, so an actor that has one must import it itself.
        is_forked = not placement.has_gpu and role.may_be_forked(self._config)
        actor = ray.remote(
            num_gpus=placement.gpus,
            label_selector={"ray.io/node-id": placement.node.id},
            runtime_env=runtime_env(env, self._forks if is_forked else None),
            **ACTOR_OPTIONS,
        )(actor_class).remote()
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

    def _class_and_env(self, role: Role) -> tuple[type[Actor], dict[str, str]]:
        if role.actor_class is None:
            assert self.listening is not None
            return self.listening.actor_class, {**self.listening.env}
        env = {**actor_env(), **role.env()}
        if role is ENGINE and any(map(self._config.engine.args.get, Flag.FOR_PEERS)):
            del env[Variable.HOST_IP]  # so that vLLM advertises its own node's address to its peers
        return role.actor_class, env

    def kill(self, actor: ActorHandle) -> None:
        self._actors.pop(actor, None)
        ray.kill(actor)

    async def dismiss(self, actor: ActorHandle) -> None:
        """Kill an actor, after giving it a moment to end its child processes cleanly."""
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
