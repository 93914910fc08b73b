"""Turns a video or audio file into the tower's input and its layout."""

from functools import cached_property, partial

from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalKwargsItem

from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.decoders import Decoders
from raypool.encoders.vllm.processor.frames import splits_video, with_enough_frames
from raypool.encoders.vllm.processor.hearing import Hearing, longest_span_s
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.listed_frames import count_listed
from raypool.encoders.vllm.processor.resampling import ConvolutionInBlocks
from raypool.encoders.vllm.processor.shrinking import Shrinker
from raypool.encoders.vllm.processor.stock_reading import stock_reads_sound, stock_reads_video
from raypool.errors import BadRequestError
from raypool.media.decode import Media
from raypool.media.sound import Samples
from raypool.media.sources import FRAMES
from raypool.media.video import VideoFile
from raypool.protocol.media import Layout

_STOCKS_FRAMES = 32
"""By default, stock vLLM keeps only this many frames of a video that is sent as a list."""


class ClipProcessor:
    """Decodes a clip and runs the model's processor on it.

    It has its own tokenizer, so it can run on one thread while another thread processes an image.
    """

    def __init__(self, model: ModelConfig, limits: MediaConfig) -> None:
        self.processor = MediaProcessor(model, has_own_tokenizer=True)
        self._model, self._decoders = model, Decoders(self.processor.processor.info, limits)
        self._limits = limits

    def __call__(self, media: Media) -> tuple[MultiModalKwargsItem, Layout]:
        process = partial(self.processor, modality=media.modality)
        if media.modality == "audio":
            sound = self._sound(media)
            with ConvolutionInBlocks():
                return process(sound, media.processor_kwargs)
        if not splits_video(self._model):
            return process(self._decoders(media), media.processor_kwargs)
        shrinker = Shrinker(process, media.processor_kwargs)
        video = with_enough_frames(self._decoders(media, shrinker), self._model)
        return process(video, shrinker.settings)

    def stock_reads(self, media: Media) -> bool:
        """Whether stock vLLM shows the model all of this clip, and as raypool does."""
        try:
            if media.modality == "audio":
                return stock_reads_sound(media, *self._sound(media))
            if media.data.startswith(FRAMES):
                kept = self._decoders.video_settings(media).get("num_frames", _STOCKS_FRAMES)
                return kept < 0 or count_listed(media.data) <= kept
            video = VideoFile(media, self._limits)
            video.look_through()
            return stock_reads_video(media.data, video)
        except BadRequestError:
            return False

    @cached_property
    def _hearing(self) -> Hearing:
        span_s = longest_span_s(self.processor.processor.info.get_hf_processor())
        return Hearing(partial(self.processor, modality="audio"), span_s)

    def _sound(self, media: Media) -> tuple[Samples, int]:
        samples, rate = self._decoders(media)
        self._hearing.check(len(samples) / rate, media.processor_kwargs)
        return self._hearing.without_padding(samples, rate), rate
