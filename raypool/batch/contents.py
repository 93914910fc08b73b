"""Content parts as datasets spell them, and the places in messages where a row's files go."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from raypool.errors import BadRequestError
from raypool.protocol.media import MODALITIES, Modality

_IMAGE_PARTS = ("image", "image_url", "input_image", "image_embeds")
_IMAGE_FIELDS = ("image_url", "image", "image_embeds", "url", "path", "source", "bytes")
_CLIP_PARTS: dict[str, Modality] = {"video": "video", "video_url": "video"}
_CLIP_PARTS |= {"audio": "audio", "audio_url": "audio", "input_audio": "audio"}
_DOCUMENT_PARTS = ("file", "input_file", "document")
"""The pool reads these or refuses them by name. Either beats a model that reads the JSON."""
_PARTS = (*_IMAGE_PARTS, *_CLIP_PARTS, *_DOCUMENT_PARTS, "text", "input_text")
_A = {"image": "an image", "video": "a video", "audio": "audio"}

Holder: TypeAlias = tuple[Modality, dict[str, Any]]
"""An item's `image_url` or the like, in the messages. Its `url` is still the input's cell."""


def place_files(messages: list[Any], files: Mapping[Modality, list[Any]]) -> list[Holder]:
    """The row's files fill the parts that have none. The rest open the first user message."""
    for message in messages:
        if own := message.pop("images", None):  # as in Ollama's API
            _prepend(message, [{"type": "image", "image": image} for image in listed(own)])
    remaining = {kind: iter(_make_room(messages, kind, files[kind])) for kind in MODALITIES[::-1]}
    holders = []
    for parts in _part_lists(messages):
        for index, part in enumerate(parts):
            if kind := modality_of(part):
                if part.get("text"):
                    raise BadRequestError(f"a part has both text and {_A[kind]}; make two of it")
                url = {"url": next(remaining[kind]) if (own := source_of(part)) is None else own}
                holders.append((kind, url))
                parts[index] = {"type": f"{kind}_url", f"{kind}_url": url}
    return holders


def _make_room(messages: list[Any], kind: Modality, files: list[Any]) -> list[Any]:
    """Returns those of the files that the messages now have an empty part for."""
    lists = _part_lists(messages)
    sources = [source_of(part) for parts in lists for part in parts if modality_of(part) == kind]
    if empty := sum(source is None for source in sources):
        if empty != len(files):
            plural = "images" if kind == "image" else "clips"
            cause = f"the messages have {empty} empty {kind} parts for {len(files)} {plural}"
            raise BadRequestError(cause)
        return files
    # A dataset may name a file both in its part and in a column.
    if files := [file for file in files if file not in sources and {"url": file} not in sources]:
        if (first := next((m for m in messages if m.get("role") == "user"), None)) is None:
            raise BadRequestError(f"the row has {_A[kind]}, and no user message to put it in")
        _prepend(first, [{"type": kind} for _ in files])
    return files


def _prepend(message: dict[str, Any], parts: list[Any]) -> None:
    content = message.get("content", [])
    rest = content if isinstance(content, list) else [{"type": "text", "text": content}]
    message["content"] = [*parts, *rest]


def _part_lists(messages: list[Any]) -> Iterator[list[Any]]:
    return (m["content"] for m in messages if isinstance(m.get("content"), list))


def has_document(messages: list[Any]) -> bool:
    parts = (part for parts in _part_lists(messages) for part in parts if isinstance(part, Mapping))
    return any(part.get("type") in _DOCUMENT_PARTS for part in parts)


def without_empty_text(message: dict[str, Any]) -> dict[str, Any]:
    """Drop the empty prompt beside a row's media, for which vLLM may add a line break."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": [part for part in parts if part != {"type": "text", "text": ""}]}


def listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def is_image(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part["type"] in _IMAGE_PARTS if "type" in part else source_of(part) is not None


def modality_of(part: Any) -> Modality | None:
    if is_image(part):
        return "image"
    return _CLIP_PARTS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def source_of(part: Mapping[str, Any]) -> Any:
    is_clip = str(part.get("type")) in _CLIP_PARTS
    fields = (*_CLIP_PARTS, *_IMAGE_FIELDS) if is_clip else _IMAGE_FIELDS
    # A struct of nulls is left empty.
    source = next((part[name] for name in fields if part.get(name) not in (None, {}, "")), None)
    if part.get("type") == "input_audio" and isinstance(source, Mapping):
        return f"data:;base64,{data}" if isinstance(data := source.get("data"), str) else data
    return source


def is_part(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    if "type" in item:
        return item["type"] in _PARTS
    return item.keys() == {"text"} or "image" in item or "image_url" in item
