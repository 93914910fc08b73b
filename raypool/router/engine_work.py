"""The items that engines encode with their own towers, from the claim to the cached embeddings.

A claim lets one engine encode an item. No other engine waits for a claim, because its request may
still be far back in a queue. If another engine needs the item, the claim is taken back, and an
encoder does the work. Only once the engine has begun the item do others wait for its embeddings.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from uuid import uuid4

from ray.actor import ActorHandle

from raypool.errors import LostError, RaypoolError
from raypool.protocol.engine import BegunItem, EngineLoad, EngineNews
from raypool.protocol.media import Encoded, Key, Prepared, TowerVersion
from raypool.router.meter import Meter
from raypool.router.policy.affinity import Affinity
from raypool.router.store import Store
from raypool.runtime.calls import call, detach

_PATIENCE_S, _PATIENCE_FACTOR = 5, 3
"""A begun item moves to an encoder after this time, plus this multiple of its engine's backlog."""


@dataclass
class Claimed:
    """An item that one engine may encode, and has not begun."""

    item: Prepared
    engine: int
    claim: str = field(default_factory=lambda: uuid4().hex)
    users: int = 0
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Begun:
    key: Key
    rows: "asyncio.Future[Encoded | None]"
    item: Prepared | None
    """For an encoder, should the embeddings fail to arrive. `None` if the claim had ended."""


@dataclass
class _Engine:
    actor: ActorHandle
    following: asyncio.Task[None]
    token_s: float = 0
    interactive_until_s: float = 0


class EngineWork:
    """Follows each engine's news, keeps the claims, and caches what the engines have encoded."""

    def __init__(self, store: Store, meter: Meter, affinity: Affinity) -> None:
        self._store, self._meter, self._affinity = store, meter, affinity
        self._engines: dict[int, _Engine] = {}
        self._claimed: dict[Key, Claimed] = {}
        self._begun: dict[Key, _Begun] = {}
        self._claimed_cost = Counter[int]()
        self._awaited_cost = Counter[int]()
        self._resets, self._turns = 0, count()
        self.can_encode = False
        """Whether the engines have their towers, and outboxes."""
        self.claimed_bytes = 0
        """The size of the pixels that wait in engines' queues."""
        self.is_encoding: Callable[[Key], bool] = lambda _: False
        """Whether an encoder has been given this item."""
        self.on_progress: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        return len(self._claimed) + len(self._begun)

    def __contains__(self, key: Key) -> bool:
        return key in self._claimed or key in self._begun

    def set_engines(self, actors: Mapping[int, ActorHandle]) -> None:
        for index, engine in [*self._engines.items()]:
            if actors.get(index) != engine.actor or engine.following.done():
                self._engines.pop(index).following.cancel()
                self._affinity.note_backlog(index, 0)
        for index in actors.keys() - self._engines.keys():
            following = asyncio.create_task(self._follow(index, actors[index]))
            self._engines[index] = _Engine(actors[index], following)

    def is_following(self, engine: int) -> bool:
        return engine in self._engines and not self._engines[engine].following.done()

    def next_in_turn(self) -> ActorHandle:
        """A living engine. They take turns, so that a second try passes one that is asleep."""
        if not (living := [*filter(self.is_following, self._engines)]):
            raise LostError("the item is too large for an encoder, and no engine is serving")
        return self._engines[living[next(self._turns) % len(living)]].actor

    def is_interactive(self, engine: int) -> bool:
        return time.monotonic() < self._engines[engine].interactive_until_s

    def wait_s(self, engine: int, tower_s: float, own_tokens: int = 0) -> float:
        """How long a new prompt would wait for the engine. `tower_s` is the time for one token.

        It passes the prompts that await an encoder, and does not wait for its `own_tokens`.
        """
        tokens = max(0, self._affinity.backlog(engine) - self._awaited_cost[engine] - own_tokens)
        return tokens * self._engines[engine].token_s + self._claimed_cost[engine] * tower_s

    def item(self, key: Key) -> Prepared | None:
        """The item with this key, if an engine has a claim on it or has begun it."""
        found = self._claimed.get(key) or self._begun.get(key)
        return found.item if found else None

    def claimant(self, key: Key) -> int | None:
        return self._claimed[key].engine if key in self._claimed else None

    def rows(self, key: Key) -> "asyncio.Future[Encoded | None] | None":
        """If an engine has begun the item: its embeddings, or `None` if they fail to arrive."""
        return asyncio.shield(self._begun[key].rows) if key in self._begun else None

    @contextmanager
    def claiming(self, item: Prepared, engine: int) -> Iterator[Claimed]:
        """Leave an item to an engine, while any of that engine's requests holds a claim."""
        if (claimed := self._claimed.get(item.key)) is None:
            claimed = self._claimed[item.key] = Claimed(item, engine)
            self._claimed_cost[engine] += item.layout.cost
            self.claimed_bytes += item.nbytes
        claimed.users += 1
        try:
            yield claimed
        finally:
            claimed.users -= 1
            if not claimed.users:
                self._end(claimed)

    @contextmanager
    def counting(self, nbytes: int) -> Iterator[None]:
        """Record that, during the block, an engine has this many bytes of pixels with no claim."""
        self.claimed_bytes += nbytes
        try:
            yield
        finally:
            self.claimed_bytes -= nbytes
            asyncio.get_running_loop().call_soon(self.on_progress)

    @contextmanager
    def awaiting(self, cost: int, engine: int) -> Iterator[None]:
        """Record that, during the block, this much of the engine's backlog waits for an encoder."""
        self._awaited_cost[engine] += cost
        try:
            yield
        finally:
            self._awaited_cost[engine] -= cost

    def take_back(self, key: Key) -> None:
        """End any claim on an item that an encoder is about to get."""
        if claimed := self._claimed.get(key):
            self._end(claimed)
            if engine := self._engines.get(claimed.engine):
                engine.actor.withdraw.remote(key, claimed.claim)

    def note_reset(self) -> None:
        """Record that the pool's and the engines' caches are cleared. Begun items stay out."""
        self._resets += 1
        self._affinity.forget()

    def _end(self, claimed: Claimed) -> None:
        if not claimed.is_over.is_set():
            claimed.is_over.set()
            del self._claimed[claimed.item.key]
            self._claimed_cost[claimed.engine] -= claimed.item.layout.cost
            self.claimed_bytes -= claimed.item.nbytes
            asyncio.get_running_loop().call_soon(self.on_progress)

    async def _follow(self, index: int, actor: ActorHandle) -> None:
        """Read an engine's news until it dies. `set_engines` then follows its replacement."""
        is_first = True
        with suppress(RaypoolError):
            while True:
                news: EngineNews = await call(actor.news.remote(is_first), "engine")
                is_first = False
                self._note_load(index, news.load)
                for item in news.begun:
                    self._note_begun(index, item)

    def _note_load(self, index: int, load: EngineLoad) -> None:
        engine = self._engines[index]
        engine.token_s = load.token_s
        engine.interactive_until_s = time.monotonic() + load.interactive_for_s
        self._affinity.note_backlog(index, load.prefill_tokens)

    def _note_begun(self, index: int, item: BegunItem) -> None:
        key, loop = item.key, asyncio.get_running_loop()
        self._meter.encoded_in_engine()
        if key in self._begun or key in self._store.rows.lru or self.is_encoding(key):
            self._meter.count("images_encoded_twice")
        tower_s = 1 / (self._meter.rate.value or float("inf"))
        begun = _Begun(key, loop.create_future(), self.item(key))
        expected_s = self.wait_s(index, tower_s)
        if self.claimant(key) == index:
            self._end(self._claimed[key])
        self.take_back(key)
        self._store.note_encoded(key, item.layout)
        if begun.item and not begun.item.is_kept:  # its embeddings never leave the engine
            return
        self._begun.setdefault(key, begun)
        timer = loop.call_later(
            _PATIENCE_S + _PATIENCE_FACTOR * expected_s, self._finish, begun, None
        )
        begun.rows.add_done_callback(lambda _: timer.cancel())
        detach(self._collect(self._engines[index].actor, item, begun))

    async def _collect(self, actor: ActorHandle, item: BegunItem, begun: _Begun) -> None:
        """Fetch the embeddings as a call's result, so that the router owns them like any others."""
        resets, encoded = self._resets, None
        reported, rows = actor.take_rows.options(num_returns=2).remote(item.ticket)
        with suppress(RaypoolError):
            report: tuple[int, TowerVersion] | None = await call(reported, "engine")
            if report is not None and report[1] == self._store.tower:
                encoded = Encoded(item.key, item.layout, (rows,), tower=self._store.tower)
                if resets == self._resets:
                    self._store.rows.put(encoded, report[0])
        self._finish(begun, encoded)

    def _finish(self, begun: _Begun, encoded: Encoded | None) -> None:
        if self._begun.get(begun.key) is begun:
            del self._begun[begun.key]
        if not begun.rows.done():
            begun.rows.set_result(encoded)
