"""Finds the longest audio that a model takes whole. Some processors silently cut off the rest."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any, NoReturn

import numpy as np

from raypool.errors import BadRequestError
from raypool.lru import LruCache
from raypool.media.sound import Samples
from raypool.protocol.keys import fingerprint

_RATE = 16_000
_PADDING_S = 0.1
"""Lossy formats add up to this much silence to audio that was cut to the limit."""
_FIRST_TRY_S = 16
_REMEMBERED_SETTINGS = 64


@dataclass
class _Known:
    heard_s: int = 0
    """The longest audio that the processor is known to take whole."""
    is_limit: bool = False


class Hearing:
    """Refuses audio that is so long that the model's processor would truncate it.

    It finds the limit by processing a tone with and without its last second muted, and comparing
    the results. No setting gives the limit: Qwen2-Audio and Qwen2.5-Omni have the same kind of
    feature extractor, and call it differently.
    """

    def __init__(
        self, process: Callable[[Any, Mapping[str, Any]], tuple[Any, ...]], span_s: float | None
    ) -> None:
        """`span_s` is the result of `longest_span_s`."""
        self._process, self._known = process, LruCache[_Known](_REMEMBERED_SETTINGS)
        self._span_s = span_s

    def without_padding(self, samples: Samples, rate: int) -> Samples:
        """Drop the padding beyond the longest span from audio that has passed `check`."""
        return samples if self._span_s is None else samples[: int(self._span_s * rate)]

    def check(self, seconds: float, settings: Mapping[str, Any]) -> None:
        """Raise if the processor, with a request's `settings`, would cut audio of this length."""
        if self._span_s is not None and seconds - _PADDING_S > self._span_s:
            _refuse(seconds, self._span_s)
        if (known := self._known.use(name := fingerprint(settings))) is None:
            self._known.put(name, known := _Known(), 1)
        needed_s = ceil(seconds - _PADDING_S)
        while known.heard_s < needed_s and not known.is_limit:
            tried_s = min(needed_s, max(_FIRST_TRY_S, 2 * known.heard_s))
            if self._cuts(tried_s, settings):
                between = range(known.heard_s + 1, tried_s)
                known.heard_s += bisect_left(between, True, key=lambda s: self._cuts(s, settings))
                known.is_limit = True
            else:
                known.heard_s = tried_s
        if known.heard_s < needed_s:
            _refuse(seconds, known.heard_s)

    def _cuts(self, seconds: int, settings: Mapping[str, Any]) -> bool:
        tone = np.tile(np.sin(np.arange(_RATE, dtype=np.float32) / 5) / 2, seconds)
        muted = tone.copy()
        # Mute only 0.9 s, as a window that ends before the last second still overlaps its start.
        muted[-_RATE * 9 // 10 :] = 0
        whole, shorter = (self._process((each, _RATE), settings)[0] for each in (tone, muted))
        return bool(whole == shorter)


def longest_span_s(hf_processor: object) -> float | None:
    """The longest audio that a span has tokens for, if the processor caps the span alone.

    Gemma 4's processor does so. Its tower would make embeddings for the rest of the audio too.
    """
    tokens = getattr(hf_processor, "audio_seq_length", None)
    token_ms = getattr(hf_processor, "audio_ms_per_token", None)
    return tokens * token_ms / 1000 if tokens and token_ms else None


def _refuse(seconds: float, heard_s: float) -> NoReturn:
    raise BadRequestError(
        f"it lasts {seconds:,.1f} s, and this model hears only {heard_s:g} s of a sound. Send it "
        "as several parts"
    )
