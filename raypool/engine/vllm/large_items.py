"""Encodes an item for the pool that is too large for an encoder that shares a GPU.

The engine has the memory for any item, as vLLM reserves it for the engine's own tower. A request
usually brings such an item's pixels along. This slower way is for all other cases, such as
`/v1/encode` and embeddings that were evicted.
"""

import asyncio
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from vllm.distributed import get_pp_group, get_world_group
from vllm.v1.engine.async_llm import AsyncLLM

from raypool.device.download import is_finite
from raypool.encoders.vllm.processor.tensors import restore
from raypool.encoders.vllm.tower import eager
from raypool.errors import RaypoolError, describe
from raypool.media.rows import as_rows, dtype_name
from raypool.protocol.media import Rows


async def encode_between_steps(
    llm: AsyncLLM, pixels: Any, cost: int, check: Callable[[], None]
) -> Rows | RaypoolError:
    """Have the ranks encode one pickled piece. It goes by file, as vLLM's queues are small.

    `check` runs just before the call. The core takes its calls in order, so no later sleep or
    update can come between them.
    """
    with TemporaryFile() as given, TemporaryFile() as made:
        await asyncio.to_thread(pixels.tofile, given)
        paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in (given, made)]
        check()
        failures = await llm.collective_rpc("raypool_encode", args=(*paths, cost))
        if failure := next(filter(None, failures), None):
            return RaypoolError(f"the encoder failed: {failure}")
        data = await asyncio.to_thread(np.fromfile, made, np.uint8)
    dtype = llm.model_config.dtype
    return Rows(data, (cost, len(data) // cost // dtype.itemsize), dtype_name(dtype))


def encode_in_rank(worker: Any, given: str, made: str, cost: int) -> str | None:
    """The ranks' side of `encode_between_steps`. Returns the cause of a failure."""
    if not get_pp_group().is_first_rank:
        return None
    try:
        item = restore(pickle.loads(Path(given).read_bytes()))
        (inputs,) = eager.batches([item], worker.model_config, worker.device)
        (rows,) = eager.forward(worker.get_model(), inputs, worker.model_config)
        if rows.ndim != 2 or len(rows) != cost:
            return f"expected {cost} embedding tokens, got the shape {[*rows.shape]}"
        if not is_finite(rows):
            return "the embeddings are not finite"
        if get_world_group().is_first_rank:
            as_rows(rows.to("cpu", worker.model_config.dtype).contiguous()).data.tofile(made)
    except Exception as error:
        return describe(error)
    return None
