"""Which engine takes a request: the one that holds its prefix, unless that is much the busier."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile

from raypool.core.ledger import Ledger
from raypool.types import Key

BLOCK = 32
PREFIX_WORTH = 4
"""An engine that holds a whole prompt is worth this many more requests of load, plus a quarter."""
_REMEMBERED_BLOCKS = 1 << 15  # a million tokens an engine, about what a large GPU's cache holds


def prefix_blocks(tokens: Sequence[int], images: Mapping[int, Key], salt: str | None) -> list[int]:
    """A hash for each whole block, of all that leads up to its end."""
    inside: dict[int, list[Key]] = {}
    for offset, key in images.items():
        inside.setdefault(offset // BLOCK, []).append(key)
    blocks = [hash(salt)]
    for index in range(len(tokens) // BLOCK):
        block = tokens[index * BLOCK : (index + 1) * BLOCK]
        blocks.append(hash((blocks[-1], *block, *inside.get(index, ()))))
    return blocks[1:]


class Affinity:
    """It remembers what it sent, and asks no engine. A wrong guess costs only a prefill."""

    def __init__(self, engines: int) -> None:
        self.load = dict.fromkeys(range(engines), 0)
        self._sent = [Ledger[bool](_REMEMBERED_BLOCKS) for _ in range(engines)]
        self._chosen_at, self._clock = [0] * engines, count(1)

    def choose(self, engines: Sequence[int], blocks: Sequence[int]) -> int:
        names = [*map(str, blocks)]
        worth = PREFIX_WORTH + min(self.load[engine] for engine in engines) / 4

        def rank(engine: int) -> tuple[float, int]:
            held = sum(1 for _ in takewhile(self._sent[engine].__contains__, names))
            # Ties take turns.
            return self.load[engine] - worth * held / max(1, len(names)), self._chosen_at[engine]

        engine = min(engines, key=rank)
        self._chosen_at[engine] = next(self._clock)
        for name in reversed(names):  # so that a prefix outlasts what follows it
            self._sent[engine].put(name, True, 1)
        return engine
