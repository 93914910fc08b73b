"""Times one image through a built backend, with a graph and eagerly, for `raypool check`."""

import torch

from raypool.encoders.base import EncoderBackend
from raypool.errors import GraphError
from raypool.media.decode import Media
from raypool.media.rows import compare
from raypool.protocol.encoder import Audit, BatchLimits
from raypool.runtime.actor import stopwatch


def audit(backend: EncoderBackend, limits: BatchLimits, file: bytes) -> Audit:
    image, prepare_s = stopwatch(backend.preprocess, Media(file))

    @torch.inference_mode()
    def encode(bucket: int | None) -> list[torch.Tensor]:
        return [rows.to("cpu", copy=True) for rows in backend.forward_batch([image.item], bucket)]

    def graph_runs() -> int | None:
        status = backend.graph_status()
        return None if status is None else status.graph_runs

    encode(None)  # the first run on a shape is slower
    eager, eager_s = stopwatch(encode, None)
    # Twice if need be: a backend may answer a bucket's first batch eagerly, to check the graph.
    for _ in range(2 if (bucket := limits.bucket_for(image.cost)) else 0):
        before = graph_runs()
        graphed, graphed_s = stopwatch(encode, bucket)
        if before is None or graph_runs() != before:
            try:
                return Audit(image.cost, prepare_s, eager_s, graphed_s, compare(graphed, eager))
            except GraphError as error:
                return Audit(image.cost, prepare_s, eager_s, graphed_s, mismatch=str(error))
    return Audit(image.cost, prepare_s, eager_s)
