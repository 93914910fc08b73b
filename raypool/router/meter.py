"""What the router has counted and timed, for its own decisions and for the supervisor."""

import time
from collections import Counter
from collections.abc import Iterable

from ray.actor import ActorHandle

from raypool.protocol.encoder import BatchLimits, FileReport
from raypool.protocol.status import Events
from raypool.router.policy.admission import Ratio
from raypool.router.policy.packing import Batch
from raypool.router.policy.sides import Trips

_METRICS = {"cached": "cache_hits", "encoded": "cache_misses", "joined": "cache_joins"}
_CALL_S, _MAX_FILES = 0.005, 16


class Meter:
    """The router's counters, and its moving averages of costs, sizes and times."""

    def __init__(self) -> None:
        self.totals, self.events = Counter[str](), Events()
        self.files = 0
        self.rate = Ratio()
        """The embedding tokens per second of one busy encoder."""
        self.trips = Trips()
        self.image_cost, self.pixels_bytes, self._file_s = Ratio(), Ratio(), Ratio()

    def count(self, what: str, by: int = 1) -> None:
        self.totals[what] += by
        self.events.count(_METRICS.get(what, what), by=by)

    def prepared(self, report: FileReport) -> None:
        self.files += 1
        self.events.observe(report.seconds, "stage_seconds", "preprocess")
        if report.layout.modality == "image":  # a clip does not predict the files to come
            self.image_cost.add(report.layout.cost, 1)
            self.pixels_bytes.add(report.nbytes, 1)
            self._file_s.add(report.seconds, 1)

    @property
    def files_per_call(self) -> int:
        """The number of files per preprocessor call: one, unless files cost less than the call."""
        return max(1, min(_MAX_FILES, int(_CALL_S / (self._file_s.value or _CALL_S))))

    def encoded_in_engine(self, images: int = 1) -> None:
        self.count("images_encoded", images)
        self.count("images_encoded_in_engines", images)

    def encoded(
        self,
        batch: Batch[ActorHandle],
        limits: BatchLimits,
        seconds: float,
        queued_at: Iterable[float],
    ) -> None:
        events, began = self.events, time.monotonic() - seconds
        self.rate.add(batch.cost, seconds)
        self.count("batches")
        self.count("rows_encoded", batch.cost)
        events.count("padding_rows", by=(batch.bucket or batch.cost) - batch.cost)
        events.observe(batch.cost / limits.max_cost, "batch_fill")
        events.observe(seconds, "stage_seconds", "encode")
        for at in queued_at:
            events.observe(max(0, began - at), "stage_seconds", "queue")
