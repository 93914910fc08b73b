"""Starts a pool: places its actors, has them load the model, and sizes the cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raypool.config import Config
from raypool.encoders.actor import Encoder
from raypool.encoders.model_actor import ModelActor
from raypool.encoders.preprocessor import Preprocessor
from raypool.errors import ConfigError
from raypool.migrations.keys import find_preloaded
from raypool.protocol.encoder import BatchLimits, EncoderInfo
from raypool.protocol.engine import EngineInfo
from raypool.protocol.pool import PoolInfo
from raypool.protocol.stored import Preloaded
from raypool.router.actor import RouterActor
from raypool.router.policy.budgets import Budgets
from raypool.runtime.calls import call, gather_or_cancel, submit
from raypool.storage.provenance import StoredFile, check_measurement, needs_measurement
from raypool.supervisor.explanations import explain
from raypool.supervisor.launcher import Listening
from raypool.supervisor.nodes import place_when_possible
from raypool.supervisor.policy.placement import PoolPlacement, with_listeners
from raypool.supervisor.replica import Replica
from raypool.supervisor.replicas import Replicas
from raypool.supervisor.roles import ENCODER, ENGINE, LISTENER, PREPROCESSOR, ROUTER
from raypool.vllm_compat.names import Flag
from raypool.vllm_compat.options import NO_EFFECT

Say = Callable[[str], None]


async def start_actors(
    replicas: Replicas, config: Config, listening: Listening | None, say: Say
) -> PoolInfo:
    """Start every actor but the listeners, which need a pool that serves."""
    whole = await place_when_possible(config, say)
    whole = with_listeners(config, whole) if listening else whole
    say(f"Placement:\n{whole}")
    await replicas.create(whole)
    (router,), preprocessors = replicas.by_role[ROUTER], replicas.by_role[PREPROCESSOR]
    encoders, engines = replicas.by_role[ENCODER], replicas.by_role[ENGINE]
    if listening:
        await _check_listening(replicas, listening)

    say(f"Reading the config and tokenizer of {config.served_model_name}")
    loaders = [*encoders, *preprocessors, *engines]
    # An engine's core starts last and takes longest. So in a pool with engines, preprocessors do
    # not import early, which leaves the CPUs to the actors that the core waits for.
    for replica in () if engines else preprocessors:
        submit(replica.actor, ModelActor.import_early, config)
    resolved = replicas.resolved = await loaders[0].call_to_start(ModelActor.resolve, config)
    config = resolved.config
    for name in sorted(config.engine.args.keys() & NO_EFFECT.keys()):
        say(f"{name} has no effect: {NO_EFFECT[name]}")
    stored: dict[Any, StoredFile] = {}
    if config.cache.preload:  # before any weights load, so that wrong settings fail early
        stored = await preprocessors[0].call_to_start(Preprocessor.find_stored, resolved)

    async def start(replica: Replica) -> None:
        await replicas.start(replica)
        say(f"{replica.name} is ready")

    for replica in replicas.by_role[LISTENER]:
        replica.actor.import_early.remote(config)
    if encoders:
        say(f"Loading weights in {config.engine.args[Flag.DTYPE]} (the first run downloads them)")
    await gather_or_cancel(map(start, loaders))

    encoder: EncoderInfo = min((each.info for each in encoders or preprocessors), key=_capacity)
    limits = [each.info.max_item_cost for each in encoders]  # which differ from GPU to GPU
    encoder = replace(encoder, max_item_cost=min(filter(None, limits), default=None))
    engine_infos: list[EngineInfo] = [each.info for each in engines]
    engine = min(engine_infos, key=lambda info: info.max_model_len, default=None)
    replicas.batch_limits = BatchLimits.choose(config.router, encoder)
    replicas.engines_encode = bool(engine and engine.tower_ranks)
    store_bytes = _store_bytes(whole, engines)
    replicas.budgets = Budgets.choose(config, store_bytes, encoder.width * resolved.value_bytes)
    for line in replicas.budgets.describe(store_bytes, engine):
        say(line)
    if engine is not None:
        for line in explain(resolved, whole, encoder, engine):
            say(line)
    nodes = {each.placement.node for each in encoders or preprocessors}
    replicas.mapped_bytes = replicas.budgets.mapped_bytes(engine) // len(nodes)
    await gather_or_cancel([replicas.start(router), *map(replicas.map_store, loaders)])
    preloaded = await _preload(replicas, stored, encoder.width, say) if stored else Preloaded()

    first: EncoderInfo = loaders[0].info
    replicas.desired.tower_names = first.tower_names
    replicas.desired.first_tower = first.tower_checksum
    return PoolInfo(resolved, encoder, engine, preloaded)


async def start_listeners(replicas: Replicas, listening: Listening) -> None:
    await _check_listening(replicas, listening)  # again, as loading took a while
    await gather_or_cancel(map(replicas.start, replicas.by_role[LISTENER]))


async def _check_listening(replicas: Replicas, listening: Listening) -> None:
    first = replicas.by_role[LISTENER][0]
    await call(first.actor.check.remote(listening), first.name)


def _capacity(encoder: EncoderInfo) -> tuple[bool, int]:
    """The sort key for the encoder whose limits the pool uses.

    Encoders without buckets sort last, so one failed capture does not turn off the others' graphs.
    """
    return not encoder.buckets, encoder.max_batch_cost or 0


def _store_bytes(whole: PoolPlacement, engines: list[Replica]) -> float:
    """The bytes available for embeddings, in the object stores of the nodes that make them."""
    makers = {each.node for each in whole.encoders or whole.preprocessors}
    total = 0.0
    for node in makers:
        store = node.resources["object_store_memory"]
        beside: list[EngineInfo] = [each.info for each in engines if each.placement.node == node]
        regions = sum(info.region_bytes + info.outbox_bytes for info in beside)
        # Ray may have sized its store to nearly all of /dev/shm, where the regions are too.
        room = max(store, beside[0].shared_bytes) - regions if beside else store
        total += max(min(store, room), store / 10)
    return total


async def _preload(
    replicas: Replicas, stored: dict[Any, StoredFile], width: int, say: Say
) -> Preloaded:
    """Fill the cache from stored embeddings. An encoder first checks the files that need it."""
    resolved = replicas.resolved
    (router,), encoders = replicas.by_role[ROUTER], replicas.by_role[ENCODER]
    unproven = {at for at, file in stored.items() if needs_measurement(file, resolved)}
    if unproven and encoders:
        measurement = await encoders[0].call_to_start(Encoder.measure, resolved)
        try:
            check_measurement(stored.values(), resolved, measurement)
        except ConfigError as error:
            raise ConfigError(f"cache.preload: {error}") from None
    elif unproven:  # without encoders, a pool serves no embeddings and loses only layouts
        say(f"Not preloading {len(unproven)} files, as only an encoder could check them")
        stored = {at: file for at, file in stored.items() if at not in unproven}
    keys = await router.call_to_start(RouterActor.warm, [*stored], width)
    say(f"Preloaded {len(keys)} images")
    return find_preloaded((file.fingerprint for file in stored.values()), keys, resolved)
