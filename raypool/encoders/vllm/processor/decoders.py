"""Decodes video and audio files into the processor's input, with vLLM's own frame sampling."""

from collections.abc import Mapping
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from vllm.multimodal.media import MediaWithBytes, VideoMediaIO
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.multimodal.video import (
    Qwen2VLVideoBackend,
    Qwen3VLVideoBackend,
    VideoBackend,
    get_video_loader_backend_for_processor,
)
from vllm.transformers_utils.processor import get_video_processor_cls_name

from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.listed_frames import count_listed, sample_listed
from raypool.encoders.vllm.processor.shrinking import Plan, Shrinker
from raypool.encoders.vllm.processor.stock_reading import stock_reads_video
from raypool.encoders.vllm.processor.video_loader import ChosenFrames, load_from
from raypool.errors import BadRequestError, describe
from raypool.media.animation import Animation, needs_pillow
from raypool.media.decode import Media
from raypool.media.sound import load_sound
from raypool.media.sources import FRAMES
from raypool.media.timeline import Frame, VideoSource
from raypool.media.video import VideoFile

_ADD_NO_FRAMES = VideoBackend, Qwen2VLVideoBackend, Qwen3VLVideoBackend
"""The video loaders that add no frames after decoding.

With any other loader, the size to which the processor resizes frames is not known in advance.
"""
_MISCOUNTED = 1
"""OpenCV often counts a frame too many, and vLLM then goes on without its last sampled frame."""
_MAX_LISTED_FRAMES = 1 << 17
"""The longest list of frames that is sampled from. Frames that are not chosen cost time too."""


class Decoders:
    """Decodes clips for one model, within the limits of the config's `media` section."""

    def __init__(self, info: BaseProcessingInfo, limits: MediaConfig) -> None:
        self._limits, self._video_defaults = limits, dict[str, Any]()
        if info.allowed_mm_limits.get("video"):  # as vLLM's own connector chooses them
            name = get_video_processor_cls_name(info.ctx.model_config)
            loader = {"video_backend": get_video_loader_backend_for_processor(name)}
            self._video_defaults = info.get_video_frame_limits() | loader

    def __call__(self, media: Media, shrinker: Shrinker | None = None) -> Any:
        try:
            if media.modality == "audio":
                return load_sound(media.data, self._limits)
            decode = self._listed if media.data.startswith(FRAMES) else self._file
            return decode(media, self.video_settings(media), shrinker)
        except BadRequestError:
            raise
        except Exception as error:  # a bad file or setting may raise any error
            cause = error if isinstance(error, ValueError) else describe(error)
            raise BadRequestError(f"cannot be decoded: {cause}") from error

    def choose_frames(self, media: Media, shrinker: Shrinker) -> ChosenFrames | None:
        """The frames that decoding would give the processor, or `None` if only decoding tells."""
        settings = self.video_settings(media)
        if media.data.startswith(FRAMES):
            chosen = _listed_frames(media, settings)
        else:
            video_io = VideoMediaIO(None, **settings)
            loader = video_io.video_loader
            if not (_takes_a_source(loader, settings) and type(loader) in _ADD_NO_FRAMES):
                return None
            chosen, _ = load_from(video_io, media.data, self._source(media), lambda c: c).media
        self._plan(chosen, shrinker)  # which raises if the frames exceed a limit
        return chosen

    def video_settings(self, media: Media) -> dict[str, Any]:
        return self._video_defaults | {**media.sampling}

    def _listed(
        self, media: Media, settings: Mapping[str, Any], shrinker: Shrinker | None
    ) -> MediaWithBytes:
        sample = _listed_frames(media, settings)
        return MediaWithBytes((self._read(sample, shrinker), sample.metadata), media.data)

    def _file(
        self, media: Media, settings: Mapping[str, Any], shrinker: Shrinker | None
    ) -> MediaWithBytes:
        source, video_io = self._source(media), VideoMediaIO(None, **settings)
        if not _takes_a_source(loader := video_io.video_loader, settings):
            return self._by_stock(media.data, source, settings)
        read = partial(self._read, shrinker=shrinker if type(loader) in _ADD_NO_FRAMES else None)
        return load_from(video_io, media.data, source, read)

    def _source(self, media: Media) -> VideoSource:
        return (Animation if needs_pillow(media.data) else VideoFile)(media, self._limits)

    def _by_stock(
        self, file: bytes, source: VideoSource, settings: Mapping[str, Any]
    ) -> MediaWithBytes:
        """Decode a video with vLLM's own code. Raises if that code would misread the file.

        This is for settings that name a decoder, and for loaders whose decoder cannot be replaced.
        """
        if isinstance(source, VideoFile) and source.has_alpha:
            source.look_through()
        if not (isinstance(source, VideoFile) and stock_reads_video(file, source, _MISCOUNTED)):
            raise BadRequestError(
                "the decoder that this model or media_io_kwargs.video asks for would misread this "
                "file. Convert it to an MP4 with a constant frame rate"
            )
        charged, frame_bytes = 0, 3 * prod(source.size)

        def charge(nbytes: int) -> None:
            nonlocal charged
            charged += nbytes
            self._check(charged // frame_bytes, charged)

        # vLLM charges its image loader's budget before each allocation, so check the limits there.
        images = SimpleNamespace(decoded_budget=SimpleNamespace(charge=charge))
        video = VideoMediaIO(images, **settings).load_bytes(file)
        decoded, sampled = len(video.media[0]), charged // frame_bytes
        if decoded < (1 if settings.get("frame_recovery") else max(1, sampled - _MISCOUNTED)):
            raise BadRequestError(f"the file is damaged: {decoded} of {sampled} frames decode")
        return video

    def _read(self, sample: ChosenFrames, shrinker: Shrinker | None) -> Frame:
        """Decode the frames, each at no more than the size at which the model sees it."""
        count, height, width, *channels = sample.shape
        plan = self._plan(sample, shrinker)
        if shrinker:
            shrinker.has_resized = plan.resize is not None
        size = plan.resize.size if plan.resize else (height, width)
        frames = np.empty((count, *size, *channels), np.uint8)
        for index, frame in enumerate(sample.frames):
            frames[index] = plan.resize(frame) if plan.resize else frame
        return frames

    def _plan(self, sample: ChosenFrames, shrinker: Shrinker | None) -> Plan:
        self._check(count := sample.shape[0], 0)
        plan = Plan(None, prod(sample.shape))
        if shrinker:
            plan = shrinker.plan(sample.shape, sample.metadata)
        self._check(count, plan.nbytes)
        return plan

    def _check(self, frames: int, nbytes: int) -> None:
        if frames > (most := self._limits.max_video_frames):
            _refuse(frames, f"media.max_video_frames ({most:,})")
        if nbytes > (size := self._limits.max_decoded_size):
            _refuse(frames, f"media.max_decoded_size ({size.human_readable()})")


def _listed_frames(media: Media, settings: Mapping[str, Any]) -> ChosenFrames:
    if (count := count_listed(media.data)) > _MAX_LISTED_FRAMES:
        raise BadRequestError(f"it lists {count:,} frames, more than {_MAX_LISTED_FRAMES:,}")
    return sample_listed(media, settings)


def _takes_a_source(loader: object, settings: Mapping[str, Any]) -> bool:
    """Whether raypool's decoder can take the place of this video loader's own."""
    return isinstance(loader, VideoBackend) and settings.get("backend", "opencv") == "opencv"


def _refuse(frames: int, limit: str) -> NoReturn:
    raise BadRequestError(f"its {frames:,} sampled frames exceed {limit}; sample fewer")
