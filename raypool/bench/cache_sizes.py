"""`raypool bench --cache-sizes`: estimates how large a cache a user's requests need.

It loads the model's processor, but no weights.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from pydantic import ByteSize

from raypool.bench import report
from raypool.bench.traffic import Traffic
from raypool.config import Config
from raypool.encoders.registry import create_backend, resolve
from raypool.errors import BadRequestError, RaypoolError
from raypool.frontend.vllm.messages import take_media
from raypool.lru import LruCache
from raypool.media.decode import Media, key_of, limit_pillow
from raypool.media.limits import Allowance
from raypool.media.sources import read
from raypool.protocol.keys import digest
from raypool.protocol.media import Key, Options, Part, entry_bytes
from raypool.vllm_compat.names import Flag

_NEARLY_ALL = 0.95
_MIB = 1 << 20


class Use(NamedTuple):
    """One occurrence of an item in a request."""

    key: Key
    nbytes: int
    is_in_prefix: bool
    """Whether an earlier request had the same messages, up to and including this item's message."""


@dataclass(frozen=True)
class Point:
    """The hit rates at one cache size."""

    max_bytes: int
    hit_rate: float
    """The hit rate if the engines' prefix caches hold nothing, so every item needs embeddings."""
    hit_rate_with_prefixes: float
    """The hit rate if the prefix caches hold every prefix. A covered item counts as a hit."""


def hit_rate(uses: Sequence[Use], max_bytes: int, has_prefixes: bool) -> float:
    """Replay the uses through the pool's own LRU cache, and return the share that are hits."""
    cache, hits = LruCache[bool](max_bytes), 0
    for key, nbytes, is_in_prefix in uses:
        if (has_prefixes and is_in_prefix) or cache.use(key):
            hits += 1
        else:
            cache.put(key, True, nbytes)
    return hits / len(uses)


def curve(uses: Sequence[Use]) -> list[Point]:
    """The hit rates at sizes from 0 up to a cache that holds every item.

    Each size is a whole number of MiB, and about a fifth larger than the one before.
    """
    whole, sizes = sum({use.key: use.nbytes for use in uses}.values()), [0]
    least = min(use.nbytes for use in uses)
    while sizes[-1] < whole:
        wanted = min(whole, max(least, sizes[-1] * 2**0.25))
        sizes.append(int(-(-wanted // _MIB)) * _MIB)
    return [Point(n, hit_rate(uses, n, False), hit_rate(uses, n, True)) for n in sizes]


def suggested(points: Sequence[Point]) -> Point:
    """The smallest cache with nearly all the hits of the largest."""
    return next(each for each in points if each.hit_rate >= _NEARLY_ALL * points[-1].hit_rate)


class _Reader:
    def __init__(self, config: Config) -> None:
        self._resolved = resolve(config)
        self._backend, self._media = create_backend(self._resolved), config.media
        limit_pillow(config.media.max_image_pixels)
        self._sizes: dict[Key, int] = {}
        self._named: dict[str, Key] = {}
        self._prefixes: set[str] = set()

    @property
    def dtype(self) -> str:
        return self._resolved.config.engine.args[Flag.DTYPE]

    async def uses(self, body: dict[str, Any]) -> list[Use]:
        prefix = digest(repr((body.get("cache_salt"), body.get("tools"))).encode())
        found: dict[Key, Use] = {}
        allowance, prefixes = Allowance(self._media), []
        for message in body.get("messages") or ():
            stubbed, parts = take_media([message], bool(self._backend.embeddings_width))
            keys = [await self._key(part, allowance) for part in parts.values()]
            prefixes.append(prefix := digest(json.dumps([prefix, stubbed, keys]).encode()))
            found |= {key: Use(key, self._sizes[key], prefix in self._prefixes) for key in keys}
        self._prefixes.update(prefixes)
        return [*found.values()]

    async def _key(self, part: Part, allowance: Allowance) -> Key:
        if part.source is None:
            if part.uuid not in self._named:
                raise BadRequestError(f"no earlier image has the uuid {part.uuid!r}")
            return self._named[part.uuid]
        file, resolved = await read(part.source, allowance.of(part.modality)), self._resolved
        if part.modality not in resolved.max_items:
            raise BadRequestError(f"the model takes no {part.modality}")
        if (key := key_of(resolved.fingerprint, file, part.modality)) not in self._sizes:
            media = Media.of(file, resolved.config, part.modality, Options())
            layout = self._backend.preprocess(media).layout
            row_bytes = self._resolved.width * self._resolved.value_bytes
            self._sizes[key] = entry_bytes(layout, layout.cost * row_bytes)
        if part.uuid is not None:
            self._named[part.uuid] = key
        return key


async def uses_in(traffic: Traffic, config: Config) -> list[Use]:
    reader, uses, failures = _Reader(config), list[Use](), list[str]()
    print(f"Embeddings are counted in {reader.dtype}; --dtype chooses another.")
    for number, line in traffic:
        try:
            uses += await reader.uses(line.body)
        except (RaypoolError, ValueError) as error:
            failures.append(f"line {number}: {error}")
    if failures:
        print(f"Left out {len(failures):,} requests, such as {failures[0]}")
    return uses


def size_cache(traffic: Traffic, config: Config, folder: Path) -> None:
    if not (uses := asyncio.run(uses_in(traffic, config))):
        raise RaypoolError("no request has an image that could be read")
    best = suggested(points := curve(uses))
    folder.mkdir(parents=True, exist_ok=True)
    whole = {"model": config.model, "suggested": asdict(best), "curve": [*map(asdict, points)]}
    (folder / "cache.json").write_text(json.dumps(whole, indent=1) + "\n")
    _chart(points, best).savefig(folder / "cache.png", dpi=110)
    report.show_figures("Hit rates", [*_steps(points)])
    distinct = len({use.key for use in uses})
    print(f"{len(uses):,} images in {len(traffic):,} requests, {distinct:,} distinct.")
    print(f"Suggested: cache: {{max_size: {best.max_bytes // _MIB}MiB}}")
    print(f"The chart is {folder / 'cache.png'}.")


def _steps(points: Sequence[Point]) -> Iterator[dict[str, str]]:
    """Yield a table row for each cache size at which either hit rate rises."""
    before = None
    for point in points:
        if (rates := (f"{point.hit_rate:.0%}", f"{point.hit_rate_with_prefixes:.0%}")) != before:
            size = ByteSize(point.max_bytes).human_readable()
            yield {
                "cache.max_size": size,
                "the pool alone": rates[0],
                "with prefix caches": rates[1],
            }
        before = rates


def _chart(points: Sequence[Point], best: Point) -> Figure:
    axes = (figure := Figure((7, 4), layout="constrained")).subplots()
    sizes = [point.max_bytes / _MIB for point in points]
    with_prefixes = [100 * point.hit_rate_with_prefixes for point in points]
    axes.step(sizes, with_prefixes, where="post", label="with prefix caches that never evict")
    axes.step(
        sizes, [100 * p.hit_rate for p in points], where="post", label="the pool's cache alone"
    )
    axes.axvline(best.max_bytes / _MIB, color="grey", linestyle=":", label="suggested")
    axes.set_xscale("symlog", linthresh=sizes[1])
    axes.set(xlabel="cache.max_size, MiB", ylabel="images not encoded again, %", ylim=(-2, 102))
    axes.legend()
    return figure
