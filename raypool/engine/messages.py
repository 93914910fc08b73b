"""Takes the images out of chat messages, so that vLLM never fetches or decodes one."""

from collections.abc import Iterable, Mapping
from typing import Any

from raypool.errors import BadRequestError
from raypool.media.sources import ImageSource

_IMAGE_TYPES = {"image_url": "image_url", "input_image": "image_url", "image_pil": "image_pil"}
_OTHER_MEDIA = (
    *("audio_embeds", "audio_url", "input_audio", "video_embeds", "video_url"),
    *("image_embeds", "prompt_embeds"),
)


def has_parts(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, Iterable) and not isinstance(content, str | bytes | Mapping)


def take_images(messages: list[Any]) -> tuple[list[Any], list[ImageSource]]:
    """The messages with a well-formed stub for each image, and the images in order."""
    sources: list[ImageSource] = []

    def stub(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        # vLLM lets a part omit its type, and ignores the type of a part that has a uuid.
        present = (name for name in (*_IMAGE_TYPES, *_OTHER_MEDIA) if part.get(name) is not None)
        kind = str(part.get("type") or next(present, ""))
        if not kind:
            raise BadRequestError("a content part has no 'type'", param="messages")
        if kind in _OTHER_MEDIA:
            raise BadRequestError(f"{kind} parts are not supported, only images", param="messages")
        # A client's uuid is dropped: two clients may give one name to different images.
        rest = {name: value for name, value in part.items() if name not in ("uuid", *_IMAGE_TYPES)}
        if kind not in _IMAGE_TYPES:
            return rest
        source = part.get(_IMAGE_TYPES[kind])
        source = source.get("url") if isinstance(source, Mapping) else source
        if source is None:
            raise BadRequestError(f"image {len(sources) + 1} has no url", param="messages")
        sources.append(source)
        return {**rest, "type": "image_url", "image_url": {"url": "data:,"}}

    stubbed = [
        {**message, "content": [stub(part) for part in message["content"]]}
        if has_parts(message)
        else message
        for message in messages
    ]
    return stubbed, sources


def name_images(messages: Iterable[Any], keys: Iterable[str]) -> list[Any]:
    """Turn each stub into the form in which vLLM takes an image that it has seen before."""
    remaining = iter(keys)

    def name(part: Any) -> Any:
        if isinstance(part, Mapping) and part.get("type") == "image_url":
            return {**part, "image_url": None, "uuid": next(remaining)}
        return part

    return [
        {**message, "content": [name(part) for part in message["content"]]}
        if has_parts(message)
        else message
        for message in messages
    ]
