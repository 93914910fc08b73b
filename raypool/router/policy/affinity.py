"""Which engine takes a request: the one that holds its prefix, unless that is much the busier."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple, Self

from raypool.lru import LruCache
from raypool.protocol.keys import digest
from raypool.protocol.media import Key

BLOCK = 32
PREFIX_WORTH = 4
"""An engine that holds a whole prompt is worth this many more requests of load, plus a quarter."""
ROWS_WORTH = 1
"""One that holds the rows of all its images, which spares only their copy, is worth this many."""
_REMEMBERED_TOKENS = 1 << 20  # about what a large GPU's KV cache holds
_REMEMBERED_IMAGES = 64
_GROWTH = 16
"""Each stretch of a prompt is up to this fraction of all before it, so a long one has few."""


@dataclass(frozen=True)
class PromptOutline:
    """What the choice needs of a prompt."""

    stretches: tuple[tuple[str, int], ...] = ()
    """A hash of all that leads up to each one's end, and its own tokens."""
    images: tuple[Key, ...] = ()

    @classmethod
    def of(cls, tokens: Sequence[int], images: Mapping[int, Key], salt: str | None) -> Self:
        """`images` are by their offsets."""
        stretches, name, start = [], repr(salt), 0
        while (end := start + BLOCK * max(1, start // BLOCK // _GROWTH)) <= len(tokens):
            inside = [key for offset, key in images.items() if start <= offset < end]
            # Python's hash of whole numbers is the same in every process, and that of text is not.
            name = digest(repr((name, hash(tuple(tokens[start:end])), inside)).encode())[:16]
            stretches.append((name, end - start))
            start = end
        return cls(tuple(stretches), tuple(dict.fromkeys(images.values())))


class Assignment(NamedTuple):
    engine: int
    is_confined: bool = False
    """Whether the request must run there, even if that engine was not among its choices."""


class Affinity:
    """It remembers what was sent, and asks no engine. A wrong guess costs only a prefill."""

    def __init__(self) -> None:
        self.load = Counter[int]()
        self._prefixes = defaultdict[int, LruCache[bool]](lambda: LruCache(_REMEMBERED_TOKENS))
        self._images = defaultdict[int, LruCache[bool]](lambda: LruCache(_REMEMBERED_IMAGES))
        self._chosen_at, self._clock = Counter[int](), count(1)

    def choose(self, engines: Sequence[int], prompt: PromptOutline) -> int:
        worth = PREFIX_WORTH + min(self.load[engine] for engine in engines) / 4
        tokens = sum(length for _, length in prompt.stretches)

        def rank(engine: int) -> tuple[float, int]:
            held = takewhile(lambda each: each[0] in self._prefixes[engine], prompt.stretches)
            prefix = sum(length for _, length in held) / max(1, tokens)
            rows = sum(key in self._images[engine] for key in prompt.images)
            gain = worth * prefix + ROWS_WORTH * rows / max(1, len(prompt.images))
            return self.load[engine] - gain, self._chosen_at[engine]  # ties take turns

        engine = min(engines, key=rank)
        self._chosen_at[engine] = next(self._clock)
        for name, length in reversed(prompt.stretches):  # so a prefix outlasts what follows it
            self._prefixes[engine].put(name, True, length)
        for key in prompt.images:
            self._images[engine].put(key, True, 1)
        return engine

    @contextmanager
    def assigned(self, engines: Sequence[int], prompt: PromptOutline) -> Iterator[int]:
        """The request counts as that engine's load until the block ends."""
        self.load[engine := self.choose(engines, prompt)] += 1
        try:
            yield engine
        finally:
            self.load[engine] -= 1
