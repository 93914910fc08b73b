"""Chooses a request's engine: the one with the fewest outstanding tokens, less what it caches."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple, Self

from raypool.lru import LruCache
from raypool.protocol.engine import SHORT_TOKENS
from raypool.protocol.keys import digest
from raypool.protocol.media import Key

BLOCK = 32
REQUEST_TOKENS = 256
"""The tokens that a request is expected to have left, apart from the prefill of a long prompt."""
PREFIX_WORTH = 4
"""If an engine has seen the whole prompt, its load is reduced by this many requests, plus a quarter
of the least busy engine's load."""
ROWS_WORTH = 1
"""If an engine has seen all the prompt's items, its load is reduced by this many requests. That
saves only the copy of their embeddings."""
_REMEMBERED_TOKENS = 1 << 20  # about what a large GPU's KV cache holds
_REMEMBERED_IMAGES = 64
_GROWTH = 16
"""A stretch is up to 1/_GROWTH of the tokens before it, so a long prompt has few stretches."""


@dataclass(frozen=True)
class PromptOutline:
    """A summary of a prompt, with enough detail to choose an engine."""

    stretches: tuple[tuple[str, int], ...] = ()
    """For each stretch of the prompt: a hash of the prompt up to its end, and its length in
    tokens."""
    images: Mapping[Key, int] = field(default_factory=dict)
    """Each item's last offset in the prompt."""

    @cached_property
    def tokens(self) -> int:
        return sum(length for _, length in self.stretches)

    @classmethod
    def of(cls, tokens: Sequence[int], images: Mapping[int, Key], salt: str | None) -> Self:
        """Outline a prompt. `images` maps each item's offset in the prompt to its key."""
        stretches, name, start = [], repr(salt), 0
        while (end := start + BLOCK * max(1, start // BLOCK // _GROWTH)) <= len(tokens):
            inside = [key for offset, key in images.items() if start <= offset < end]
            # Python's hash of integers is the same in every process, unlike its hash of strings.
            name = digest(repr((name, hash(tuple(tokens[start:end])), inside)).encode())[:16]
            stretches.append((name, end - start))
            start = end
        return cls(tuple(stretches), {images[offset]: offset for offset in sorted(images)})


class Assignment(NamedTuple):
    """The engine that the router has chosen for a request."""

    engine: int
    is_confined: bool = False
    """Whether the request must run there, even if that engine was not among its choices."""
    tokens: int = 0
    """How many tokens the request has added to the engine's backlog."""
    missing: tuple[Key, ...] = ()
    """The prompt's items that the engine most likely has in neither of its caches."""


class Affinity:
    """Chooses engines by their load and by the prompts that each has been sent.

    It never asks an engine what it has cached, as a wrong guess costs only a prefill.
    """

    def __init__(self) -> None:
        self.load = Counter[int]()
        """How many requests each engine has."""
        self._reported = Counter[int]()
        self._unreported = defaultdict[int, dict[int, int]](dict)
        """For each engine, the tokens of each long prompt given to it since its last report."""
        self._prefixes = defaultdict[int, LruCache[bool]](lambda: LruCache(_REMEMBERED_TOKENS))
        self._images = defaultdict[int, LruCache[bool]](lambda: LruCache(_REMEMBERED_IMAGES))
        self._chosen_at, self._clock = Counter[int](), count(1)

    def backlog(self, engine: int) -> int:
        """The tokens of long prompts that the engine has left to prefill."""
        return self._reported[engine] + sum(self._unreported[engine].values())

    def note_backlog(self, engine: int, tokens: int) -> None:
        """Take an engine's own report, which replaces the estimates so far."""
        self._reported[engine] = tokens
        self._unreported[engine].clear()

    def forget(self) -> None:
        """Record that the engines' caches have been cleared."""
        self._prefixes.clear()
        self._images.clear()

    def choose(self, engines: Sequence[int], prompt: PromptOutline) -> Assignment:
        worth = PREFIX_WORTH + min(self.load[engine] for engine in engines) / 4
        cached = {engine: self._cached_tokens(engine, prompt) for engine in engines}

        def rank(engine: int) -> tuple[float, int]:
            prefix = cached[engine] / max(1, prompt.tokens)
            rows = sum(key in self._images[engine] for key in prompt.images)
            gain = worth * prefix + ROWS_WORTH * rows / max(1, len(prompt.images))
            tokens = REQUEST_TOKENS * (self.load[engine] - gain) + self.backlog(engine)
            return tokens - cached[engine], self._chosen_at[engine]  # ties take turns

        engine = min(engines, key=rank)
        uncovered = (key for key, offset in prompt.images.items() if offset >= cached[engine])
        missing = tuple(key for key in uncovered if key not in self._images[engine])
        self._remember(engine, prompt)
        tokens = prompt.tokens - cached[engine]
        return Assignment(engine, tokens=tokens if tokens > SHORT_TOKENS else 0, missing=missing)

    @contextmanager
    def assigned(self, engines: Sequence[int], prompt: PromptOutline) -> Iterator[Assignment]:
        """Choose an engine, and count the request as its load until the block ends."""
        assignment, number = self.choose(engines, prompt), next(self._clock)
        self.load[engine := assignment.engine] += 1
        if assignment.tokens:
            self._unreported[engine][number] = assignment.tokens
        try:
            yield assignment
        finally:
            self.load[engine] -= 1
            self._unreported[engine].pop(number, None)

    def _remember(self, engine: int, prompt: PromptOutline) -> None:
        self._chosen_at[engine] = next(self._clock)
        for name, length in reversed(prompt.stretches):  # in reverse, so a prefix is evicted last
            self._prefixes[engine].put(name, True, length)
        for key in prompt.images:
            self._images[engine].put(key, True, 1)

    def _cached_tokens(self, engine: int, prompt: PromptOutline) -> int:
        held = takewhile(lambda each: each[0] in self._prefixes[engine], prompt.stretches)
        return sum(length for _, length in held)
