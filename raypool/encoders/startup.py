"""Builds a backend, and finds at start-up what would otherwise fail every request."""

import torch

from raypool.device.sharing import uses_mps
from raypool.device.weights import checksum
from raypool.encoders.base import EncoderBackend, Preprocessed
from raypool.encoders.registry import create_backend
from raypool.errors import ConfigError
from raypool.media.decode import Media
from raypool.media.samples import noise, png
from raypool.protocol.encoder import BatchLimits, EncoderInfo
from raypool.protocol.pool import ResolvedModel

_LEAST_ITEM_COST = 2048
"""However small its GPU, an encoder takes this much: a 1080p screenshot on Qwen3-VL."""


def build_backend(
    resolved: ResolvedModel, shares_gpu: bool = False, limits: BatchLimits | None = None
) -> tuple[EncoderBackend, EncoderInfo]:
    config, backend = resolved.config, create_backend(resolved)
    # Between two steps, an engine's tower would still apply the adapters of its last batch.
    if shares_gpu and resolved.engines_encode and not config.engine.adapts_tower:
        asked = config.router.max_batch_cost or 0, *(config.router.buckets or ())
        # A replacement gets the items that the pool's first encoders took, whatever its own GPU.
        backend.max_item_cost = limits.max_item_cost if limits else max(_LEAST_ITEM_COST, *asked)
        backend.may_raise_item_cost = limits is None
    wanted = () if config.encoder.graphs == "off" else config.router.buckets
    if wanted is not None:
        backend.buckets = wanted
    try:
        backend.build(config.model)
        tensors = backend.model_tensors() if config.engine.updatable else None
        info = EncoderInfo(
            buckets=() if wanted == () else tuple(backend.buckets or ()),
            max_batch_cost=backend.max_batch_cost,
            max_batch_items=backend.max_batch_items,
            width=backend.width or _measure_width(backend),
            image_token_id=backend.image_token_id,
            embeddings_width=backend.embeddings_width,
            weight_bytes=backend.weight_bytes(),
            max_item_cost=backend.max_item_cost,
            uses_mps=uses_mps(),
            tower_names=tuple(tensors) if tensors else None,
            tower_checksum=checksum(tensors) if tensors else "",
        )
        if wanted and info.buckets and set(wanted) != set(info.buckets):
            raise ConfigError(f"router.buckets: the backend has its own, {[*info.buckets]}")
        BatchLimits.choose(config.router, info)
        if not backend.uses_model_processor:  # the model's own tower always fits the model
            _check_fit(backend, info, resolved)
    except BaseException:
        backend.close()
        raise
    return backend, info


def _sample(backend: EncoderBackend) -> Preprocessed:
    return backend.preprocess(Media(png(noise((224, 224)))))


def _measure_width(backend: EncoderBackend) -> int:
    sample = _sample(backend)
    with torch.inference_mode():
        (rows,) = backend.forward_batch([sample.item], None)
    if rows.ndim != 2 or len(rows) != sample.cost:
        raise ConfigError(
            f"the backend gave shape {[*rows.shape]} for an image of cost {sample.cost}, "
            "not [cost, width]"
        )
    return rows.shape[1]


def _check_fit(backend: EncoderBackend, info: EncoderInfo, resolved: ResolvedModel) -> None:
    model, token = resolved.config.model, info.image_token_id
    if info.width != resolved.width:
        raise ConfigError(
            f"the backend's embeddings have width {info.width}, but {model} takes {resolved.width}"
        )
    if token is not None and (type(token) is not int or not 0 <= token < resolved.vocab_size):
        raise ConfigError(
            f"the backend's image_token_id is {token!r}, but {model} has token ids from 0 to "
            f"{resolved.vocab_size - 1}"
        )
    if resolved.needs_grid and (info.embeddings_width or _sample(backend).grid is None):
        raise ConfigError(
            f"{model} places embeddings by M-RoPE, which needs `Preprocessed.grid`; "
            "this backend has none"
        )
