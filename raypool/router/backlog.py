"""The work that the router has admitted: how much there is, whom it holds up, whether it moves."""

from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from raypool.config import Config
from raypool.router.policy.admission import Load
from raypool.router.prefetch import Hold, Prefetcher
from raypool.router.stalls import unless_stalled
from raypool.router.workers import Workers


class Backlog:
    """A view of every place where an item can wait. It changes none of them."""

    def __init__(
        self, config: Config, max_bytes: int, workers: Workers, prefetcher: Prefetcher
    ) -> None:
        """`max_bytes` bounds the pixels that wait."""
        self._files, self._pieces = workers.preparing, workers.encoding
        self._engines, self._meter, self._prefetcher = workers.engines, workers.meter, prefetcher
        self._max_bytes, self._stall_s = max_bytes, config.recovery.wait_timeout_s
        self.is_asleep = False
        """Whether any encoder is asleep. A lack of progress is then not a failure."""

    def queued(self) -> Load:
        """The work in both queues. A file's unknown cost and size are taken from recent images."""
        files, pieces, meter = self._files, self._pieces, self._meter
        cost = pieces.cost + files.cost * (meter.image_cost.value or 1)
        files_bytes = max(files.nbytes, int(files.cost * (meter.pixels_bytes.value or 0)))
        count, encoders = len(files.in_flight) + len(pieces.in_flight), len(pieces.packer.workers)
        return Load(cost, pieces.nbytes + files_bytes, encoders, meter.rate.value, count)

    def admitted(self) -> Load:
        """The work in both queues, plus the items that wait in the prefetcher or in engines."""
        load, prefetcher = self.queued(), self._prefetcher
        cost = load.cost + prefetcher.waiting_cost
        nbytes = load.nbytes + prefetcher.waiting_bytes + self._engines.claimed_bytes
        return replace(load, cost=cost, nbytes=nbytes, images=load.images + prefetcher.waiting)

    def holds_files(self) -> bool:
        """Whether new items must wait as files, which are far smaller than their pixels.

        A file that waits cannot go to an idle engine either. So if engines encode, the encoders'
        queue holds no file back until its pixels take half of `max_bytes`.
        """
        has_room = self._engines.can_encode and self._pieces.nbytes < self._max_bytes // 2
        return (self._pieces.packer.backlogged and not has_room) or self._waits_for_engines()

    def lets_pass(self, priority: int) -> bool:
        """Whether files are held back only by work that a request of this priority goes before."""
        packer, prefetcher = self._pieces.packer, self._prefetcher
        would_pass = packer.would_pass(priority) or prefetcher.would_pass(priority)
        return would_pass and not (
            packer.is_backlogged_for(priority) or prefetcher.would_wait(priority)
        )

    def while_encoders_work(self, hold: Hold | None = None) -> AbstractAsyncContextManager[None]:
        """Fail a wait for embeddings if the encoders stall.

        Embeddings that are finished may wait long for their engine, which is not a stall.
        """

        def is_excused() -> bool:
            is_made = bool(hold and hold.rows and hold.rows.done())
            return self.is_asleep or is_made or not self._pieces.in_flight

        totals = self._meter.totals
        return unless_stalled("an encoder", self._stall_s, lambda: totals["batches"], is_excused)

    def while_preprocessors_work(self) -> AbstractAsyncContextManager[None]:
        """Fail a wait for layouts if the preprocessors stall.

        Files are held back while the encoders or the engines are busy, which is not a stall.
        """

        def progress() -> tuple[int, int]:
            return self._meter.files, self._meter.totals["batches"]

        def is_excused() -> bool:
            return self.is_asleep or (self._waits_for_engines() and not self._pieces.cost)

        return unless_stalled("a preprocessor", self._stall_s, progress, is_excused)

    def _waits_for_engines(self) -> bool:
        return self._prefetcher.waiting_bytes + self._engines.claimed_bytes >= self._max_bytes
