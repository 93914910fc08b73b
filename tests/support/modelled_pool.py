"""The real `Training` and `Reconciler`, over actors that model only what those two can observe.

A property test needs thousands of updates and deaths. tests/end_to_end/rl runs the real actors.
"""

import asyncio

from raypool.config import Config
from raypool.errors import BadRequestError, RaypoolError, UnavailableError, WakeError
from raypool.protocol.training import (
    HALF_LOADED,
    WEIGHTS,
    Checksums,
    EngineTarget,
    Sleep,
    WorkerCall,
)
from raypool.training.api import Training
from raypool.training.reconciler import Reconciler
from raypool.training.state import CATCHING_UP, Desired, EncoderState, TowerWeights

BASE, LANGUAGE, TOWER = Checksums("a", "t"), Checksums("b", "t"), Checksums("c", "u")
BY_PATH = {each.whole: each for each in (BASE, LANGUAGE, TOWER, HALF_LOADED)}
ZEROS = Checksums("zeros", "zeros")


class Actor:
    def __init__(self, index, pool):
        self.index, self.pool = index, pool
        self.is_alive, self.behind, self.is_asleep = True, CATCHING_UP, False

    async def call(self, method, *args):
        await asyncio.sleep(0)
        if self.is_alive:
            result = getattr(self, f"on_{method.__name__}")(*args)
        await asyncio.sleep(0)
        if not self.is_alive:
            raise UnavailableError("the actor has died")
        return result

    def submit(self, method, *args):
        return getattr(self, f"on_{method.__name__}")(*args)

    def fail(self, cause):
        assert not self.is_alive, f"a sound actor was given up: {cause}"

    def set_behind(self, behind):
        self.behind = behind

    def set_asleep(self, is_asleep):
        self.is_asleep = is_asleep


class Engine(Actor):
    def __init__(self, index, pool):
        super().__init__(index, pool)
        self.weights, self.target = BASE, EngineTarget()
        self.asleep, self.loaded, self.served = frozenset(), set(), set()
        self.measurements, self.needed_all = 0, None

    @property
    def serves(self):
        is_stopped = self.target.is_held or self.target.pause.is_stopped
        return self.is_alive and self.behind is None and not is_stopped

    def on_change_pause(self, change):
        pause = change.after(self.target.pause)
        if isinstance(change, Sleep) and change.level == 2 and WEIGHTS not in self.asleep:
            self.weights = ZEROS
        self.asleep |= pause.asleep
        if pause.is_stopped:  # only `follow` resumes
            self.target = EngineTarget(**vars(self.target) | {"pause": pause})

    def on_follow(self, target):
        if self.asleep - target.pause.asleep and not self.pool.can_wake:
            raise WakeError("it could not wake")
        self.target, self.asleep = target, target.pause.asleep

    def on_call_workers(self, call, place, needs_all):
        if call.kwargs.get("is_refused"):
            raise BadRequestError("nothing was done")
        if path := call.kwargs.get("weights_path"):
            assert not self.serves, "weights were written while they served"
            self.weights, self.needed_all = BY_PATH[path], needs_all
        if self.index in call.kwargs.get("fails_on", ()):
            raise RaypoolError("it broke")
        return [self.index]

    def on_checksums(self, names):
        assert WEIGHTS not in self.asleep, "weights were read in sleep"
        self.measurements += 1
        return self.weights

    def on_tower(self, names):
        assert WEIGHTS not in self.asleep, "the tower was read in sleep"
        return self.weights.tower

    def on_copy_adapter(self, adapter, files):
        return adapter.path

    def on_adapter_files(self, adapter):
        return {"adapter_config.json": b"{}"}

    def on_load_adapter(self, adapter):
        assert WEIGHTS not in self.asleep, "an adapter was loaded in sleep"
        if not self.pool.can_load:
            raise RaypoolError("the disk is full")
        self.loaded.add(adapter)

    def on_serve_adapters(self, adapters, lacking):
        assert self.loaded >= {*adapters}
        self.served, self.lacking = {*adapters}, lacking


class Encoder(Actor):
    version, checksum, has_memory = "", BASE.tower, True

    def on_set_asleep(self, is_asleep):
        self.has_memory = not is_asleep

    def on_load_tower(self, version, checksum, weights):
        assert self.has_memory and self.behind and checksum == (weights or self.checksum)
        self.version, self.checksum = version, checksum


class ModelledPool:
    """Each engine has an encoder that shares its GPU."""

    def __init__(self, engines=2, has_fixed_tower=False):
        self.can_wake = self.can_load = True
        self.engines = [Engine(index, self) for index in range(engines)]
        self.encoders = [Encoder(index, self) for index in range(engines)]
        names = None if has_fixed_tower else ("tower",)
        self.desired = Desired(tower_names=names, first_tower=BASE.tower)
        args = {"enable_lora": True, "weight_transfer_config": {"backend": "sparse_disk"}}
        self._config = Config(model="m", engine={"updatable": True, "args": args})
        self.reconciler = Reconciler(self.desired, self)
        self.training = Training(self.reconciler, self._config, engines)
        self.router_tower, self.failures = "", []

    async def __aenter__(self):
        await self.reconciler.start(self._config)
        return self

    async def __aexit__(self, *_):
        self.reconciler.adapters.close()

    def live_engines(self):
        return [engine for engine in self.engines if engine.is_alive]

    def live_encoders(self):
        alive = (encoder for encoder in self.encoders if encoder.is_alive)
        return [(e, EncoderState(e.index, TowerWeights("", BASE.tower), (e.index,))) for e in alive]

    async def update_router(self):
        self.router_tower = self.desired.weights.tower

    def note_failure(self, what, detail):
        self.failures.append(detail)

    @property
    def serving(self):
        return [engine.index for engine in self.engines if engine.serves]

    async def replace(self, actors, index):
        actors[index].is_alive = False
        actors[index] = type(actors[index])(index, self)
        await self.reconciler.run()

    async def call(self, method, leaves=None, engine=None, **kwargs):
        """Returns the state of the pool's weights. A call that fails also shows in that state."""
        kwargs |= {"weights_path": leaves.whole} if leaves else {}
        try:
            await self.training.call_workers(WorkerCall(method, kwargs=kwargs, engine=engine))
        except RaypoolError as error:
            self.error = error
        return self.desired.weights.state
