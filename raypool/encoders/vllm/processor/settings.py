"""What a checkpoint's own files say about its towers and its processors."""

from typing import Any

from vllm.multimodal.processing import BaseProcessingInfo

_PROCESSORS = {
    "image_processor": "image_processor",
    "video_processor": "video_processor",
    "feature_extractor": "audio_processor",
}


def model_settings(info: BaseProcessingInfo) -> dict[str, Any]:
    """The settings as they were loaded, so that it does not matter which file held them."""
    whole, settings = info.get_hf_processor(), {"config": info.get_hf_config().to_dict()}
    for attribute, name in _PROCESSORS.items():
        if (part := getattr(whole, attribute, None)) is not None:
            # Some of vLLM's own processors are plain objects.
            settings[name] = part.to_dict() if hasattr(part, "to_dict") else _plain_fields(part)
    return settings


def _plain_fields(part: object) -> dict[str, Any]:
    plain = (str, int, float, list, tuple, dict)
    return {name: value for name, value in vars(part).items() if isinstance(value, plain)}
