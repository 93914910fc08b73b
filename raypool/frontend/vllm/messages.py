"""Takes the media out of chat messages, so that vLLM never fetches or decodes a file.

A stub takes each item's place: a content part whose URL is only a name, such as `raypool:0`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

from pydantic import BaseModel

from raypool.errors import BadRequestError, about_item
from raypool.media.decode import EMBEDDINGS_ARE_OFF
from raypool.media.sources import ImageSource, is_bare_base64
from raypool.protocol.media import MODALITIES, Layouts, Modality, Part

STORES_NO_FILES = "this server stores no files, so a file_id names nothing; send the data or a URL"
TAKES_NO_DOCUMENTS = "this pool takes embeddings, and draws no documents"

# A part's type, the field that holds its file, and its modality.
_TYPES: dict[str, tuple[str, Modality]] = {
    "image_url": ("image_url", "image"),
    "input_image": ("image_url", "image"),
    "image_pil": ("image_pil", "image"),
    "image_embeds": ("image_embeds", "image"),
    "file": ("file", "image"),
    "input_file": ("input_file", "image"),
    "video_url": ("video_url", "video"),
    "audio_url": ("audio_url", "audio"),
    "input_audio": ("input_audio", "audio"),
}
_DOCUMENTS = ("file", "input_file")
_DOCUMENT_FIELDS = ("file_data", "file_url", "file_id", "filename", "page")
_REFUSED = ("audio_embeds", "prompt_embeds", "video_embeds")
_TEXT_TYPES = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXT_TYPES |= {"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"}
"""The types of text part, each with the field that holds its text."""
PART_TYPES = (*_TYPES, *_TEXT_TYPES)
_USUAL_TYPES = "text, image_url, file, video_url, audio_url and input_audio"
_CONTENT_FIELDS = ("text", "file_data", "file_url", *_TYPES, *_REFUSED)
_UNREAD_FIELDS = {
    "audio": "send the audio as an input_audio part",
    "function_call": "use tool_calls",
    "images": "send them as image_url parts",
}
_STUBS = tuple(f"{modality}_url" for modality in MODALITIES)


def _has_parts(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, Iterable) and not isinstance(content, str | bytes | Mapping)


def _with_parts(messages: Iterable[Any], change: Callable[[Any], Iterable[Any]]) -> list[Any]:
    return [{**m, "content": [*change(m["content"])]} if _has_parts(m) else m for m in messages]


def with_listed_parts(message: Any) -> Any:
    """Read a message's parts into a list. Pydantic validates them lazily, so it may raise here."""
    return _with_parts([message], partial(map, _with_its_text))[0]


def _with_its_text(part: Any) -> Any:
    """Refuse a text part that has no text. Pydantic accepts some, and vLLM would skip them."""
    field = _TEXT_TYPES.get(str(part.get("type"))) if isinstance(part, Mapping) else None
    if field and not isinstance(part.get(field), str):
        raise BadRequestError(f"a {part['type']} part's {field} must be a string", param="messages")
    return part


def take_media(
    messages: Iterable[Any],
    embeddings: bool = False,
    held: Mapping[str, Part] | None = None,
    first: int = 0,
) -> tuple[list[Any], dict[str, Part]]:
    """Return the messages with a stub for each item, and the items by their stubs' URLs.

    With `embeddings`, the client sends embeddings in place of images. `held` is what an earlier
    call took from the same messages. The stubs are numbered from `first`.
    """
    parts: dict[str, Part] = {}

    def read(part: Mapping[str, Any], kind: str) -> Part:
        (field, modality), uuid = _TYPES[kind], part.get("uuid")
        is_document = kind in _DOCUMENTS
        source = _document_source(part) if is_document else _source(part.get(field), kind)
        if kind == "input_audio" and source is None:  # as in a function's output
            source = part.get("audio_url")
        if held and isinstance(source, str) and source in held:
            if embeddings and held[source].is_document:
                raise BadRequestError(TAKES_NO_DOCUMENTS, param="messages")
            return held[source]
        if source is None and part.get("file_id") and uuid is None:
            raise BadRequestError(STORES_NO_FILES, param="messages")
        if uuid is not None and isinstance(source, str) and not source:
            source = None
        if source is None and uuid is None:
            name = "document" if is_document else modality
            number = 1 + sum(each.kind == name for each in parts.values())
            lacks = "file_data" if is_document else "data" if kind == "input_audio" else "url"
            raise BadRequestError(f"{name} {number} has no {lacks}", param="messages")
        if embeddings and is_document:
            raise BadRequestError(TAKES_NO_DOCUMENTS, param="messages")
        if embeddings and modality == "image":
            source = embeddings_source(source, kind, len(parts))
        elif kind == "image_embeds":
            raise about_item(len(parts), BadRequestError(EMBEDDINGS_ARE_OFF))
        page = _page_of(part) if is_document else None
        return Part(source, None if uuid is None else str(uuid), modality, is_document, page)

    def stub(part: Any) -> Any:
        if isinstance(part, BaseModel):  # as vLLM parses some outputs of functions
            part = part.model_dump(exclude_none=True)
        if isinstance(part, str):
            return part
        if not isinstance(part, Mapping):
            raise BadRequestError(f"a content part is {part!r:.60}", param="messages")
        # vLLM lets a part omit its type, and ignores the type of a part that has a uuid.
        present = (name for name in (*_TYPES, *_REFUSED) if part.get(name) is not None)
        named = (name for name in _TYPES if name in part and part.get("uuid") is not None)
        kind = str(part.get("type") or next(chain(present, named), ""))
        if not kind:
            raise BadRequestError("a content part has no 'type'", param="messages")
        _check_part(part, kind)
        # vLLM never sees a client's uuid, which it would trust as the item's key.
        taken = ("uuid", *_TYPES, *_DOCUMENT_FIELDS)
        rest = {name: value for name, value in part.items() if name not in taken}
        if kind not in _TYPES:
            return rest
        url = f"raypool:{first + len(parts)}"
        parts[url] = read(part, kind)
        field = f"{parts[url].modality}_url"
        return {**rest, "type": field, field: {"url": url}}

    return _with_parts(map(_checked_message, messages), partial(map, stub)), parts


def _checked_message(message: Any) -> Any:
    """Refuse content that vLLM would ignore. Move a `refusal` that it would drop into a part."""
    if not isinstance(message, Mapping):
        return message
    for field, remedy in _UNREAD_FIELDS.items():
        if message.get(field):
            raise BadRequestError(f"a message's {field} is not read; {remedy}", param="messages")
    if isinstance(content := message.get("content"), Mapping):
        raise BadRequestError("a message's content must be a string or a list", param="messages")
    if content and isinstance(content, str | list) and message.get("refusal"):
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        refusal = {"type": "refusal", "refusal": message["refusal"]}
        return {**message, "content": [*parts, refusal], "refusal": None}
    return message


def _check_part(part: Mapping[str, Any], kind: str) -> None:
    """Refuse a part that vLLM does not know, or that has content which vLLM would ignore."""
    if kind not in PART_TYPES:
        cause = f"{kind:.60} parts are not supported; use one of {_USUAL_TYPES}"
        raise BadRequestError(cause, param="messages")
    own = {_TEXT_TYPES.get(kind) or _TYPES[kind][0]}
    if kind in _DOCUMENTS:
        own = {"file", "file_data", "file_url"}
    elif kind == "input_audio" and not part.get(kind):
        own = {"audio_url"}
    for field in _CONTENT_FIELDS:
        if field not in own and _has_value(part.get(field)):
            cause = f"a part of type {kind} also has {field}; make two parts of it"
            raise BadRequestError(cause, param="messages")


def _has_value(value: object) -> bool:
    """Whether a field holds anything. A table's rows have nulls in the fields that a part lacks."""
    if isinstance(value, Mapping):
        return any(map(_has_value, value.values()))
    return bool(value) if isinstance(value, str) else value is not None


def _source(held: Any, kind: str) -> Any:
    if not isinstance(held, Mapping):
        return held
    if kind != "input_audio":
        return held.get("url")
    data = held.get("data")  # `format` is ignored, as the bytes tell the format
    is_bare = isinstance(data, str) and data and data[:5].lower() != "data:"
    return f"data:;base64,{data}" if is_bare else data


def _document_source(part: Mapping[str, Any]) -> Any:
    """A document's data or URL. Chat has them under `file`, and Responses in the part itself."""
    fields = part.get("file") or part
    if not isinstance(fields, Mapping):
        return fields
    data, url = fields.get("file_data") or None, fields.get("file_url") or None
    if data and url:
        raise BadRequestError("a file has both file_data and file_url; send one", param="messages")
    if not (data or url) and fields.get("file_id"):
        raise BadRequestError(STORES_NO_FILES, param="messages")
    if isinstance(data, str) and (is_bare_base64(data) or not re.match(r"/|\w{1,8}:", data)):
        return f"data:;base64,{data}"
    return data or url


def _page_of(part: Mapping[str, Any]) -> int | None:
    """The page that a document's part has chosen. It stands beside the file, or beside the type."""
    page = fields.get("page") if isinstance(fields := part.get("file"), Mapping) else None
    page = part.get("page") if page is None else page
    if page is not None and (type(page) is not int or page < 1):
        cause = f"a file's page must be a whole number from 1, got {page!r:.60}"
        raise BadRequestError(cause, param="messages")
    return page


def embeddings_source(source: Any, kind: str, index: int) -> ImageSource:
    if not isinstance(source, str) or source[:5].lower() == "data:":
        return source
    if kind == "image_embeds" and ":" not in source:  # bare base64, as vLLM's clients send it
        return f"data:;base64,{source}"
    cause = f"this pool takes embeddings in a data: URI and fetches nothing, got {source!r:.60}"
    raise about_item(index, BadRequestError(cause))


def is_stub(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _STUBS


def with_pages(messages: Iterable[Any], taken: Iterable[Part], images: Layouts) -> list[Any]:
    """Repeat each whole document's stub, so that there is one stub for each of its pages."""
    remaining, items = iter(images), iter(taken)

    def repeated(parts: Iterable[Any]) -> Iterator[Any]:
        for part in parts:
            yield part
            if is_stub(part):
                _, first = next(remaining)
                later_pages = 0 if next(items).page else first.pages - 1
                yield from (part for _ in islice(remaining, later_pages))

    return _with_parts(messages, repeated)


def write_markers(messages: Iterable[Any], marker: str) -> list[Any]:
    """Replace each stub with the marker as text, for a chat template that knows no images.

    The marker is joined to the text on both sides, as vLLM would put a newline between parts.
    """

    def glued(parts: Iterable[Any]) -> list[Any]:
        result: list[Any] = []
        after_image = False
        for part in parts:
            is_image = is_stub(part)
            if is_image or isinstance(part, str):
                part = {"type": "text", "text": marker if is_image else part}
            if (is_image or after_image) and result and "text" in result[-1] and "text" in part:
                result[-1] = {**result[-1], "text": result[-1]["text"] + part["text"]}
            else:
                result.append(part)
            after_image = is_image
        return result

    return _with_parts(messages, glued)


def name_media(messages: Iterable[Any], keys: Iterable[str]) -> list[Any]:
    """Turn each stub into a part that has only a uuid, which vLLM takes for an item it has seen."""
    remaining = iter(keys)

    def name(part: Any) -> Any:
        return {**part, part["type"]: None, "uuid": next(remaining)} if is_stub(part) else part

    return _with_parts(messages, partial(map, name))
