"""Puts the actors' reports together into the answer of /v1/pool."""

from collections import Counter
from typing import Any

from raypool.protocol.status import (
    EncoderStatus,
    EngineStatus,
    PoolStatus,
    PreprocessorStatus,
    RouterStatus,
    ThroughputStatus,
)
from raypool.supervisor.metrics import Metrics
from raypool.supervisor.replicas import Replicas
from raypool.supervisor.roles import ENCODER, ENGINE, LISTENER, PREPROCESSOR, ROUTER, Role


def pool_status(
    replicas: Replicas, metrics: Metrics, unrouted: Counter[str], throughput: ThroughputStatus
) -> PoolStatus:
    """`unrouted` counts the reuse that front ends have seen, and the router has not."""

    def described(role: Role) -> list[Any]:
        return [replica.describe() for replica in replicas.by_role[role]]

    config, desired = replicas.resolved.config, replicas.desired
    router: RouterStatus = described(ROUTER)[0]
    preprocessors: list[PreprocessorStatus] = described(PREPROCESSOR)
    encoders: list[EncoderStatus] = described(ENCODER)
    engines: list[EngineStatus] = described(ENGINE)
    for encoder, replica in zip(encoders, replicas.by_role[ENCODER], strict=True):
        encoder["asleep"] = replica.is_asleep
    for engine in engines:
        pause = desired.pauses[engine["index"]]
        engine["paused"] = pause.is_stopped
        engine["asleep"] = bool(pause.asleep)
    seconds_saved = None
    if cache := router.pop("cache", None):
        cache = cache.copy()
        cache["hits"] += unrouted["cache_hits"]
        cache["covered"] += unrouted["cache_covered"]
        cache["rows_saved"] += unrouted["rows_saved"]
        if rate := router["rows_per_encoder_s"]:
            seconds_saved = round(cache["rows_saved"] / rate, 3)
    return {
        "name": config.name,
        "model": config.model,
        "served_model_name": config.served_model_name,
        "healthy": replicas.unhealthy_reason is None,
        "draining": replicas.draining,
        "images_decoded": sum(each.get("images_decoded", 0) for each in preprocessors),
        "images_encoded": router.pop("images_encoded", None),
        "cache": cache,
        "tower_seconds_saved": seconds_saved,
        "throughput": throughput,
        "weights": {
            "state": desired.weights.state,
            "detail": desired.weights.detail,
            "version": desired.weights.version,
            "updates": desired.weights.updates,
            "tower": desired.weights.tower or None,
        },
        "adapters": [*desired.adapters],
        "latency": metrics.latency(),
        "router": router,
        "preprocessors": preprocessors,
        "encoders": encoders,
        "engines": engines,
        "listeners": described(LISTENER),
        "recent": metrics.recent(),
    }
