"""Video and audio, from a file to what the processor takes, by vLLM's own loaders and sampling."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any, NoReturn

from vllm.multimodal.media import MediaWithBytes, VideoMediaIO
from vllm.multimodal.media.audio import load_audio
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.multimodal.video import get_video_loader_backend_for_processor
from vllm.transformers_utils.processor import get_video_processor_cls_name

from raypool.config import MediaConfig
from raypool.errors import BadRequestError, describe
from raypool.media.clips import Clip, confine_opencv, inspect_clip
from raypool.media.decode import Media, load_image
from raypool.media.sources import FRAMES, from_base64
from raypool.vllm_ext.processor.shrinking import Shrinker
from raypool.vllm_ext.processor.video_loader import is_plain, watched

_MISSING_SHARE = 0.25
"""Headers often count a frame too many, and vLLM then goes on without the last that it sampled."""


class _Frames:
    """Stands for vLLM's image loader, which a video's loader tells of each allocation first."""

    def __init__(self, media: Media, limits: MediaConfig, frame_pixels: int = 0) -> None:
        self._media, self._limits, self._frame_bytes = media, limits, 3 * frame_pixels
        self.decoded_budget = self
        self.nbytes = self.count = 0
        self.is_watched = False
        """Then the frames may shrink, and the loader calls `check_bytes` once it knows."""

    def charge(self, nbytes: int) -> None:
        frames = nbytes // self._frame_bytes if self._frame_bytes else 0
        self._spend(frames, 0 if self.is_watched else nbytes)

    def check_bytes(self, nbytes: int) -> None:
        if nbytes > (limit := self._limits.max_decoded_size):
            self._refuse(f"media.max_decoded_size ({limit.human_readable()})")

    def load_base64(self, media_type: str, text: str) -> MediaWithBytes:
        """One of a list of frames."""
        try:
            file = from_base64(text)
            image = load_image(file, self._media.max_pixels, decoding=self._media.decoding)
        except ValueError as error:
            raise BadRequestError(f"frame {self.count + 1}: {error}") from None
        self._spend(1, 3 * image.width * image.height)
        return MediaWithBytes(image, file)

    def _spend(self, frames: int, nbytes: int) -> None:
        self.count, self.nbytes = self.count + frames, self.nbytes + nbytes
        if self.count > (limit := self._limits.max_video_frames):
            self._refuse(f"media.max_video_frames ({limit:,})")
        self.check_bytes(self.nbytes)

    def _refuse(self, limit: str) -> NoReturn:
        raise BadRequestError(f"its {self.count:,} sampled frames exceed {limit}; sample fewer")


class Decoders:
    def __init__(self, info: BaseProcessingInfo, limits: MediaConfig) -> None:
        confine_opencv()
        self._limits, self._video_defaults = limits, dict[str, Any]()
        if info.allowed_mm_limits.get("video"):  # as vLLM's own connector chooses them
            name = get_video_processor_cls_name(info.ctx.model_config)
            loader = {"video_backend": get_video_loader_backend_for_processor(name)}
            self._video_defaults = info.get_video_frame_limits() | loader

    def __call__(self, media: Media, shrinker: Shrinker | None = None) -> Any:
        try:
            return self._video(media, shrinker) if media.modality == "video" else self._audio(media)
        except BadRequestError:
            raise
        except Exception as error:  # the loaders trust neither the file nor the settings
            cause = error if isinstance(error, ValueError) else describe(error)
            raise BadRequestError(f"cannot be decoded: {cause}") from error

    def _video(self, media: Media, shrinker: Shrinker | None) -> Any:
        settings = self._video_defaults | {**media.sampling}
        if media.data.startswith(FRAMES):
            loader = VideoMediaIO(listed := _Frames(media, self._limits), **settings)
            video = loader.load_base64("video/jpeg", media.data[len(FRAMES) :].decode())
            if shrinker:
                listed.check_bytes(shrinker.plan(video.media[0].shape, video.media[1]).nbytes)
            return video
        pixels = self._inspected(media).frame_pixels
        if pixels > (limit := self._limits.max_image_pixels):
            raise BadRequestError(
                f"a frame has more pixels than media.max_image_pixels ({limit:,})"
            )
        loader = VideoMediaIO(sampled := _Frames(media, self._limits, pixels), **settings)
        if is_plain(plain := loader.video_loader, settings):
            loader.video_loader = watched(plain, shrinker, sampled.check_bytes, media.on_frame)
            sampled.is_watched = True
        video = loader.load_bytes(media.data)
        _check_whole(len(video.media[0]), sampled.count, settings)
        return video

    def _audio(self, media: Media) -> Any:
        if self._inspected(media).decoded_bytes > (limit := self._limits.max_decoded_size):
            cause = f"its samples exceed media.max_decoded_size ({limit.human_readable()})"
            raise BadRequestError(cause)
        return load_audio(
            BytesIO(media.data),
            sr=None,
            max_duration_s=self._limits.max_clip_s,
            max_decode_bytes=self._limits.max_decoded_size,
            backend=media.sampling.get("audio_backend"),
        )

    def _inspected(self, media: Media) -> Clip:
        clip, limit_s = inspect_clip(media.data, media.modality), self._limits.max_clip_s
        if clip.seconds > limit_s:
            cause = f"it lasts {clip.seconds:,.0f} s, and media.max_clip_s is {limit_s:g}"
            raise BadRequestError(cause)
        return clip


def _check_whole(decoded: int, sampled: int, settings: Mapping[str, Any]) -> None:
    allowed = sampled if settings.get("frame_recovery") else max(1, _MISSING_SHARE * sampled)
    if not decoded or sampled - decoded > allowed:
        raise BadRequestError(f"the file is damaged: {decoded} of {sampled} sampled frames decode")
