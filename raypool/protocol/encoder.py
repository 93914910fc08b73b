"""What preprocessors and encoders report, and the batch sizes that the router gives them."""

from bisect import bisect_left
from dataclasses import dataclass

from raypool.config import RouterConfig
from raypool.errors import ConfigError, RaypoolError
from raypool.protocol.media import Key, Layout

DEFAULT_BATCH_COST = 8192


@dataclass(frozen=True)
class EncoderInfo:
    """What an encoder reports once it has built its backend."""

    buckets: tuple[int, ...]
    max_batch_cost: int | None
    max_batch_items: int | None
    width: int
    image_token_id: int | None = None
    embeddings_width: int | None = None
    weight_bytes: int | None = None
    tower_names: tuple[str, ...] | None = None
    """The names of the model's tensors that the encoder holds, if it can follow weight updates."""
    tower_checksum: str = ""
    max_item_cost: int | None = None
    uses_mps: bool = False


@dataclass(frozen=True)
class Audit:
    """One item's cost and timings, and how its embeddings from a graph compare with eager ones."""

    cost: int
    prepare_s: float
    eager_s: float
    graphed_s: float | None = None
    error: float | None = None
    mismatch: str | None = None


@dataclass(frozen=True)
class FileReport:
    """What a preprocessor reports about one file. The pixels travel as a separate object."""

    layout: Layout
    tiles: tuple[Key, ...]
    nbytes: int
    seconds: float
    tile_costs: tuple[int, ...] = ()
    whole_bytes: int = 0


@dataclass(frozen=True)
class BatchReport:
    """What an encoder reports about one batch. The embeddings travel as separate objects."""

    outcomes: list[int | RaypoolError]
    """For each item, the size of its embeddings in bytes, or its error."""
    seconds: float


@dataclass(frozen=True)
class BatchLimits:
    """The limits within which the router forms batches. Costs are in embedding tokens."""

    buckets: tuple[int, ...]
    """The costs that encoders have a graph for, ascending. Empty if they only run eagerly."""
    max_cost: int
    max_items: int | None = None
    max_item_cost: int | None = None
    """A larger item is encoded by an engine."""

    @classmethod
    def choose(cls, config: RouterConfig, encoder: EncoderInfo) -> "BatchLimits":
        """Take the encoder's buckets and limits. The config may override the batch budget."""
        buckets = tuple(sorted(set(encoder.buckets)))
        top = buckets[-1] if buckets else None
        if config.max_batch_cost:
            budget, origin = config.max_batch_cost, "router.max_batch_cost"
        else:
            budget = encoder.max_batch_cost or top or DEFAULT_BATCH_COST
            origin = "the backend's max_batch_cost"
        if top is not None and budget > top:
            raise ConfigError(
                f"{origin} is {budget}, but the top bucket is {top}, so full batches would have no "
                "graph; lower the budget or add a bucket to router.buckets"
            )
        return cls(buckets, budget, encoder.max_batch_items, encoder.max_item_cost)

    def is_too_large(self, cost: int) -> bool:
        return cost > (self.max_item_cost or cost)

    def bucket_for(self, cost: int) -> int | None:
        """The lowest bucket that holds the cost, or `None` to run eagerly."""
        index = bisect_left(self.buckets, cost)
        return self.buckets[index] if index < len(self.buckets) else None


def doubling(low: int, high: int) -> tuple[int, ...]:
    """low, 2 * low, 4 * low and so on, ending with high."""
    return (low, *doubling(2 * low, high)) if low < high else (high,)
