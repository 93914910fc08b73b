"""Predicts how large a clip's tensors and embeddings will be, from its packets alone."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.config import ModelConfig

from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.decoders import Decoders
from raypool.encoders.vllm.processor.forecast import dry_run
from raypool.encoders.vllm.processor.frames import splits_video
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.shrinking import Shrinker
from raypool.lru import LruCache
from raypool.media.decode import Media
from raypool.media.sound import measure_sound
from raypool.protocol.keys import fingerprint
from raypool.protocol.media import Forecast

_RATE = 16_000
_STEP_S = 2
_PROBED_STEPS = 1, 2, 3, 7
_REMEMBERED_SETTINGS = 64
_PADDING_S = 0.5
"""The packets of a lossy format may last a little longer than the audio in them."""


class ClipForecaster:
    """Gives lower bounds on what a clip becomes, long before the clip could be decoded.

    It has its own tokenizer, so it can run on one thread while another thread decodes.
    """

    def __init__(self, model: ModelConfig, limits: MediaConfig) -> None:
        self._processor = MediaProcessor(model, has_own_tokenizer=True)
        self._model, self._limits = model, limits
        self._decoders = Decoders(self._processor.processor.info, limits)
        self._probed = LruCache[list[Forecast]](_REMEMBERED_SETTINGS)

    def __call__(self, media: Media) -> Forecast:
        return self._sound(media) if media.modality == "audio" else self._video(media)

    def _video(self, media: Media) -> Forecast:
        """Run the processor on as many frames as the sampler will choose, without their data."""
        if not splits_video(self._model):
            return Forecast()
        process = partial(self._processor, modality="video")
        chosen = self._decoders.choose_frames(media, Shrinker(process, media.processor_kwargs))
        if chosen is None:
            return Forecast()
        blank = torch.empty(chosen.shape, dtype=torch.uint8, device="meta")
        return dry_run(self._processor, (blank, chosen.metadata), media.processor_kwargs, "video")

    def _sound(self, media: Media) -> Forecast:
        """Process a few short silences, and extrapolate from them to the length of this audio."""
        seconds, _ = measure_sound(media.data, self._limits)
        if (steps := int((seconds - _PADDING_S) // _STEP_S)) < 1:
            return Forecast()
        if (probed := self._probed.use(name := fingerprint(media.processor_kwargs))) is None:
            probed = [self._silence(each, media.processor_kwargs) for each in _PROBED_STEPS]
            self._probed.put(name, probed, 1)
        costs, sizes = zip(*probed, strict=True)
        return Forecast(_on_the_line(costs, steps), _on_the_line(sizes, steps))

    def _silence(self, steps: int, settings: Mapping[str, Any]) -> Forecast:
        samples = np.zeros(steps * _STEP_S * _RATE, np.float32)
        return dry_run(self._processor, (samples, _RATE), settings, "audio")


def _on_the_line(probed: tuple[int, ...], steps: int) -> int:
    """The value at `steps` of the line through the `probed` values, or 0 if there is no line."""

    def at(steps: int) -> int:
        return probed[0] + (probed[1] - probed[0]) * (steps - 1)

    return at(steps) if probed == tuple(map(at, _PROBED_STEPS)) else 0
