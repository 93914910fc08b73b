"""Sizes an engine's staging region, and decides which items get a slot in it.

Embeddings reach the engine's ranks through that region. This module only keeps the books.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pydantic import ByteSize

from raypool.errors import ConfigError
from raypool.protocol.engine import Neighbours, Runs, SharedMemory
from raypool.protocol.media import Key

PATIENCE_S = 0.5
"""Cached embeddings arrive within this time. An item that takes longer awaits an encoder."""

_REGION_IMAGES, _MIN_REGION_BYTES, _REGION_SHARE = 4, 128 << 20, 0.25


class MissingItems(NamedTuple):
    """The items whose embeddings one request lacks."""

    caller: str
    """The request's `RequestTag.caller`, by which the engine asks its front end for embeddings."""
    images: Iterable[tuple[Key, int]]
    """Each item's key and the size of its embeddings in bytes, in the prompt's order."""
    is_fresh: bool = True
    """Whether this list is up to date.

    If not, the prefix cache may cover the items by now. They keep their slots, but get no new ones.
    """
    new: Container[Key] = ()
    """The keys of the items that were still to be encoded when the request arrived."""


@dataclass
class Slot:
    """The part of the staging region that is reserved for one item's embeddings."""

    ticket: int
    """Identifies this reservation, so a late message is not applied to a reuse of its bytes."""
    key: Key
    caller: str
    runs: Runs
    asked_s: float = 0
    is_filled: bool = False
    is_spoiled: bool = False
    readers: int = 0

    @property
    def nbytes(self) -> int:
        return sum(length for _, length in self.runs)


@dataclass
class _Missing:
    """One missing item, merged over all the requests that lack it."""

    nbytes: int
    callers: list[str] = field(default_factory=list)
    is_fresh: bool = False
    is_next: bool = False
    """Whether some request cannot make progress without this item."""
    is_new: bool = False


class Staging:
    """The allocator of the staging region's slots.

    A slot is given out, filled by the engine's actor, read by every rank, and taken back. A slot
    that is not filled yet may be taken back at once. That is safe because the actor writes in
    ticket order, so a stale write always lands before the next write to the same bytes.
    """

    def __init__(self, nbytes: int, ranks: int, is_chunked: bool) -> None:
        """Without chunked prefill (`is_chunked`), a request needs all its items in one step."""
        self._ranks, self._is_chunked = ranks, is_chunked
        # One request may take half the region, and so may all items that await an encoder. Then
        # neither can hold up cached items.
        self._share, self._max_awaited = nbytes // 2 if is_chunked else nbytes, nbytes // 2
        self._space = _Space(nbytes)
        self._tickets = count()
        self._by_ticket: dict[int, Slot] = {}
        self.slots: dict[Key, Slot] = {}
        self._late: set[Key] = set()
        """The items whose slots stayed empty for over `PATIENCE_S`. They then count as new."""

    def has(self, key: Key, nbytes: int) -> bool:
        """Whether the item's slot holds embeddings of this size that can be read now."""
        slot = self.slots.get(key)
        return bool(slot and slot.is_filled and not slot.is_spoiled and slot.nbytes == nbytes)

    def spoil_all(self) -> None:
        """Invalidate every slot, filled or not, so that its embeddings are requested again."""
        for slot in self.slots.values():
            slot.is_spoiled = True

    def filled(self, ticket: int) -> None:
        if slot := self._by_ticket.get(ticket):
            slot.is_filled = True

    def begin_reading(self, key: Key) -> Slot:
        self.slots[key].readers += self._ranks
        return self.slots[key]

    def end_reading(self, ticket: int) -> None:
        """Record that one rank has finished reading the slot."""
        self._by_ticket[ticket].readers -= 1

    def plan(self, requests: Iterable[MissingItems], now_s: float) -> tuple[list[Slot], list[Slot]]:
        """Assign slots for one step, and return the slots taken back and the new slots.

        `requests` must have every request that lacks items, in order of priority.
        """
        wants = self._merged(requests)
        old = [slot for slot in self.slots.values() if _is_spare(slot, wants.get(slot.key))]
        new: list[Slot] = []
        self._take_back(old)
        keys = [*wants]
        self._note_late(wants, now_s)
        awaited, surplus = self._awaited(wants)
        for position, (key, want) in enumerate(wants.items()):
            if key in self.slots or not want.is_fresh:
                continue
            if want.is_new and (awaited := awaited + want.nbytes) > max(
                self._max_awaited, want.nbytes
            ):
                continue
            if want.is_next and want.nbytes > self._space.free:
                # Displace later items, or requests that cannot run yet might fill the region and
                # block a request that can.
                later = [each for each in keys[position + 1 :] if each not in surplus]
                self._take_back(displaced := self._in_the_way(want.nbytes, later + surplus))
                old += displaced
            if want.nbytes <= self._space.free:
                new.append(self._give_slot(key, want.callers[0], want.nbytes, now_s))
            elif want.is_next:
                break  # otherwise small items could starve a large item
        return old, new

    def _note_late(self, wants: dict[Key, _Missing], now_s: float) -> None:
        """Count an item as new if its slot has stayed empty for too long.

        That delay is the only sign that the pool has evicted the item, and must encode it again.
        """
        self._late &= wants.keys()
        for key, slot in self.slots.items():
            if not slot.is_filled and now_s - slot.asked_s > PATIENCE_S:
                self._late.add(key)
        for key in self._late:
            wants[key].is_new = True

    def _awaited(self, wants: dict[Key, _Missing]) -> tuple[int, list[Key]]:
        """Return the total size of the slots that await an encoder, and the surplus items.

        Those are the late items that exceed the share of the region which such slots may take.
        """
        awaited, surplus = 0, []
        for key, want in wants.items():
            if want.is_new and key in self.slots and not self.slots[key].is_filled:
                awaited += want.nbytes
                if key in self._late and awaited > max(self._max_awaited, want.nbytes):
                    surplus.append(key)
        return awaited, surplus

    def _give_slot(self, key: Key, caller: str, nbytes: int, now_s: float) -> Slot:
        slot = Slot(next(self._tickets), key, caller, self._space.take(nbytes), now_s)
        self.slots[key] = self._by_ticket[slot.ticket] = slot
        return slot

    def _merged(self, requests: Iterable[MissingItems]) -> dict[Key, _Missing]:
        wants: dict[Key, _Missing] = {}
        for caller, images, is_fresh, new in requests:
            total = 0
            for index, (key, nbytes) in enumerate(dict(images).items()):
                if (total := total + nbytes) > self._share and index:
                    break
                want = wants.setdefault(key, _Missing(nbytes))
                want.callers.append(caller)
                want.is_fresh |= is_fresh
                want.is_new |= key in new
                want.is_next |= is_fresh and not (index and self._is_chunked)
        return wants

    def _in_the_way(self, nbytes: int, later: Sequence[Key]) -> list[Slot]:
        """Choose the slots to displace, last first, to free `nbytes` once all reads have ended.

        Returns no slots if displacing them all would not be enough.
        """
        room = self._space.free + sum(slot.nbytes for slot in self.slots.values() if slot.readers)
        displaced = []
        for key in reversed(later):
            if room < nbytes and (slot := self.slots.get(key)) and not slot.readers:
                displaced.append(slot)
                room += slot.nbytes
        return displaced if room >= nbytes else []

    def _take_back(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            del self.slots[slot.key], self._by_ticket[slot.ticket]
            self._space.give(slot.runs)


def _is_spare(slot: Slot, want: _Missing | None) -> bool:
    """Whether the slot can be taken back.

    That includes an empty slot whose caller has left, because another caller must then be asked.
    """
    if want is None or want.nbytes != slot.nbytes or slot.is_spoiled:
        return not slot.readers
    return not (slot.is_filled or slot.caller in want.callers)


class _Space:
    """The region's free list. An item may span several runs, so fragmentation wastes no bytes."""

    def __init__(self, nbytes: int) -> None:
        self.free, self._runs = nbytes, [(0, nbytes)]

    def take(self, nbytes: int) -> Runs:
        self.free -= nbytes
        taken = []
        while nbytes:
            start, length = self._runs.pop(0)
            if length > nbytes:
                self._runs.insert(0, (start + nbytes, length - nbytes))
            taken.append((start, min(length, nbytes)))
            nbytes -= min(length, nbytes)
        return tuple(taken)

    def give(self, runs: Runs) -> None:
        self.free += sum(length for _, length in runs)
        self._runs = [*_joined(sorted([*self._runs, *runs]))]


def _joined(runs: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    start, length = runs[0]
    for next_start, next_length in runs[1:]:
        if next_start != start + length:
            yield start, length
            start, length = next_start, 0
        length += next_length
    yield start, length


def region_bytes(
    given: int | None, least: int, longest: int, shared: SharedMemory, neighbours: Neighbours
) -> int:
    """Choose the size of an engine's staging region, or raise if /dev/shm is too small.

    `given` is the user's size, if any. `least` is the most that one step needs for one prompt.
    `longest` is the largest clip's size. By default that clip fits too, with an image beside it.
    """
    if given is not None and given < least:
        raise ConfigError(
            f"engine.region_size is {given:,} bytes, but one image, or without chunked prefill one "
            f"prompt's images, can have {least:,} bytes of embeddings. Raise it, or leave it out"
        )
    ample = max(_REGION_IMAGES * least, longest + least, _MIN_REGION_BYTES)
    engines, shared_bytes = neighbours.engines_on_node, shared.total_bytes
    affordable = _REGION_SHARE * min(shared_bytes / engines, shared.free_bytes)
    nbytes = int(given or max(least, min(ample, affordable)))
    room = _room_for_regions(shared, neighbours)
    if engines * nbytes > room:
        each, total, left = (ByteSize(n).human_readable() for n in (nbytes, shared_bytes, room))
        raise ConfigError(
            f"the regions of the {engines} engine(s) on this node need {each} each, but /dev/shm "
            f"has {total}, of which Ray's object store leaves them {left}. Enlarge it with "
            "Docker's --shm-size, or on Kubernetes with an emptyDir of medium Memory"
            + (", or lower engine.region_size" if given else "")
        )
    return nbytes


def outbox_bytes(region: int, least: int, shared: SharedMemory, neighbours: Neighbours) -> int:
    """Choose the size of an engine's outbox, which is 0 if /dev/shm has no room for one.

    `least` is the most that one step encodes. With twice that, a step need not wait until the
    embeddings of the step before it have left.
    """
    room = _room_for_regions(shared, neighbours) // neighbours.engines_on_node - region
    room = min(room, shared.free_bytes - region)
    return min(2 * least, max(least, min(region, room) // 2)) if room >= least else 0


def _room_for_regions(shared: SharedMemory, neighbours: Neighbours) -> int:
    # Ray puts its object store on disk if it is too large for /dev/shm. A store may also be sized
    # to nearly all of /dev/shm. The regions can still have half then, because the store takes pages
    # only as it fills, and the pool's caches leave room for the regions.
    total, store = shared.total_bytes, neighbours.store_bytes
    return total if store > total else max(total - store, total // 2)
