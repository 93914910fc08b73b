"""The lines in which a starting pool says how it divides the encoding, and why."""

from collections.abc import Iterator

from raypool.protocol.encoder import EncoderInfo
from raypool.protocol.engine import EngineInfo
from raypool.protocol.pool import ResolvedModel
from raypool.supervisor.policy.placement import PoolPlacement


def explain(
    resolved: ResolvedModel, whole: PoolPlacement, encoder: EncoderInfo, engine: EngineInfo
) -> Iterator[str]:
    yield _who_encodes(resolved, engine)
    if own := sum(placement.gpus for placement in whole.encoders):
        share = own / (own + sum(placement.gpus for placement in whole.engines))
        rest = "so engines encode what exceeds that" if engine.tower_ranks else "and no more"
        is_asked = resolved.config.encoder.gpus or resolved.config.encoder.selects_nodes
        why = "as the config says" if is_asked else "as no further engine fits on those"
        yield f"Encoders have {share:.0%} of the GPUs to themselves, {why}, {rest}"
    if whole.encoders[0].beside is None:
        return
    if engine.tower_ranks:
        yield (
            "Encoders share the engines' GPUs, so that every GPU can both encode and generate. "
            "With encoder.gpus, they get GPUs of their own"
        )
    if encoder.max_item_cost:
        yield (
            f"Engines encode all items of over {encoder.max_item_cost:,} tokens, as this tower "
            "would take too much of this GPU's memory for them"
        )
    if encoder.uses_mps:
        yield "MPS is running, so an encoder runs beside its engine, whose kernels go first"
    else:
        yield (
            "MPS is not running, so an encoder and its engine take turns on their GPU. "
            "To overlap them, run `nvidia-cuda-mps-control -d` before the pool starts"
        )


def _who_encodes(resolved: ResolvedModel, engine: EngineInfo) -> str:
    side = resolved.config.router.encode_on
    if side != "auto":
        return f"New items are encoded by the {side}, as router.encode_on says"
    if not resolved.engines_encode:
        return "New items are encoded by the encoders, as engines lack this backend's tower"
    if not engine.tower_ranks:
        return (
            "New items are encoded by the encoders, as /dev/shm has no room for engines' outboxes"
        )
    return "Each new item is encoded by an encoder or by its engine, whichever is sooner"
