"""From a video's or a sound's file to the tower's input and its layout."""

from functools import partial

from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalKwargsItem

from raypool.config import MediaConfig
from raypool.media.decode import Media
from raypool.types import Layout
from raypool.vllm_ext.processor.decoders import Decoders
from raypool.vllm_ext.processor.frames import splits_video, with_enough_frames
from raypool.vllm_ext.processor.layouts import MediaProcessor
from raypool.vllm_ext.processor.shrinking import Shrinker


class ClipProcessor:
    """It may run on one thread while another has an image."""

    def __init__(self, model: ModelConfig, limits: MediaConfig) -> None:
        self.processor = MediaProcessor(model, has_own_tokenizer=True)
        self._model, self._decoders = model, Decoders(self.processor.processor.info, limits)

    def __call__(self, media: Media) -> tuple[MultiModalKwargsItem, Layout]:
        process = partial(self.processor, modality=media.modality)
        if media.modality == "audio" or not splits_video(self._model):
            return process(self._decoders(media), media.processor_kwargs)
        shrinker = Shrinker(process, media.processor_kwargs)
        video = with_enough_frames(self._decoders(media, shrinker), self._model)
        return process(video, shrinker.settings)
