"""Gathers the measurements from which `policy/sides.py` chooses who encodes an item."""

import math

from raypool.config import RouterConfig
from raypool.protocol.engine import Offer
from raypool.protocol.media import Prepared, Reuse
from raypool.router.policy.sides import Costs, prefers_engine
from raypool.router.prefetch import Prefetcher
from raypool.router.workers import Workers


class SideChoice:
    """Decides whether a request's engine encodes an item with its own tower."""

    def __init__(self, config: RouterConfig, workers: Workers, prefetcher: Prefetcher) -> None:
        self._side, self._prefetcher = config.encode_on, prefetcher
        self._queue, self._engines, self._meter = workers.encoding, workers.engines, workers.meter

    def goes_to_engine(self, image: Prepared, reuse: Reuse, offer: Offer) -> bool:
        if reuse != "encoded":
            return self._engines.claimant(image.key) == offer.engine
        # An item that may crash a tower must fail alone, as it does in an encoder.
        is_suspect = image.layout.claimed or image.key in self._queue.deaths
        if is_suspect or not self._engines.is_following(offer.engine):
            return False
        if self._side != "auto":
            return self._side == "engines"
        if image.tiles:  # other items may share them
            return False
        if self._queue.packer.limits.is_too_large(image.layout.cost):
            return True
        costs = self._costs(image.layout.cost, offer)
        if costs is None or not prefers_engine(costs):
            return False
        self._meter.trips.note_untimed(image.layout.cost)
        return True

    def _costs(self, tokens: int, offer: Offer) -> Costs | None:
        """What an item would take on either side, or `None` until an encoder has been measured."""
        if (rate := self._meter.rate.value) is None:
            return None
        queued, engines = self._queue.cost + self._prefetcher.waiting_cost, self._engines
        encoders, own_s = len(self._queue.packer.workers), 1 / rate / offer.tower_ranks
        has_idle = len(self._queue.in_flight) + self._prefetcher.waiting < encoders
        return Costs(
            encoder_wait_s=0 if has_idle else queued / rate / encoders if encoders else math.inf,
            encoder_tower_s=tokens / rate,
            # The way on from the store costs about as much as the way there.
            trip_s=2 * self._meter.trips.seconds(tokens),
            engine_wait_s=engines.wait_s(offer.engine, own_s, offer.counted_tokens),
            engine_tower_s=tokens * own_s,
            is_interactive=engines.is_interactive(offer.engine),
        )
