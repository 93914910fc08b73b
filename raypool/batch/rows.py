"""From a record, however its file spelt it, to a chat request whose files are not yet read."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from raypool.batch.settings import Columns, plain_name
from raypool.errors import BadRequestError
from raypool.media.sources import is_long_base64
from raypool.storage.files import Location
from raypool.types import MODALITIES, Modality

_IMAGE_PARTS = ("image", "image_url", "input_image", "image_embeds")
_IMAGE_FIELDS = ("image_url", "image", "image_embeds", "url", "path", "source", "bytes")
_CLIP_PARTS: dict[str, Modality] = {"video": "video", "video_url": "video"}
_CLIP_PARTS |= {"audio": "audio", "audio_url": "audio", "input_audio": "audio"}
# The pool refuses a `file` by name, which is better than a model that reads its JSON.
_PARTS = (*_IMAGE_PARTS, *_CLIP_PARTS, "text", "input_text", "file")
_FILE_NAME = re.compile(r"^\s*(data:|\w+://)|\.\w?[a-z]\w{1,2}\s*$", re.I)
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_UNUSED = ("model", "stream", "stream_options")  # the job's config names the model
_A = {"image": "an image", "video": "a video", "audio": "audio"}

Holder: TypeAlias = tuple[Modality, dict[str, Any]]
"""An item's `image_url` or the like, in the messages. Its `url` is still the input's cell."""


@dataclass(frozen=True)
class Request:
    messages: list[Any]
    params: dict[str, Any]
    holders: list[Holder]


def _is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and value != value  # how pandas writes a missing value
    return value is None or is_nan or (isinstance(value, str) and not value.strip())


def _cell(record: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if not _is_blank(record.get(name))), None)


def as_text(value: Any) -> str | None:
    """Fit for Parquet, which holds only valid UTF-8."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | dict | list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value).encode(errors="backslashreplace").decode()


def id_of(record: Mapping[str, Any], columns: Columns, default: str) -> str:
    if "body" in record and not columns.id and (custom_id := as_text(record.get("custom_id"))):
        return custom_id
    return (as_text(_cell(record, columns.of("id"))) or "").strip() or str(as_text(default))


def _structured(value: Any) -> Any:
    """A list in a text cell, as JSON or as pandas writes one."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _from_numpy_strings, ast.literal_eval, _from_numpy):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, RecursionError, TypeError, MemoryError):
                continue
    return value


def _from_numpy_strings(text: str) -> list[str]:
    """`['a' 'b']`, which Python would read as one string."""
    if not re.fullmatch(rf"\[(({_QUOTED})\s*)+]", text):
        raise ValueError(text)
    return [*map(ast.literal_eval, re.findall(_QUOTED, text))]


def _from_numpy(text: str) -> Any:
    """An array of objects has no commas between them."""
    return ast.literal_eval(re.sub(r"}\s+{", "}, {", text))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct of a column the fields of all the others."""
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def request_of(record: Mapping[str, Any], columns: Columns, prompt: str | None) -> Request:
    cells = (_structured(record.get(name)) for name in columns.of("image"))
    images = [image for cell in cells if not _is_blank(cell) for image in _listed(cell)]
    files = {
        kind: images if kind == "image" else _clips_of(record, columns, kind) for kind in MODALITIES
    }
    messages, params = _structured(_cell(record, columns.of("messages"))), {}
    text = _cell(record, columns.of("prompt"))
    if messages is not None and text is not None and not columns.messages:
        if not columns.prompt:
            cause = "the row has both; pass --prompt-column or --messages-column to choose"
            raise BadRequestError(f"expected a prompt or messages, but {cause}")
        messages = None
    if messages is None:
        messages = _as_messages(text)
    if messages is None and isinstance(body := _structured(record.get("body")), Mapping):
        params = {k: v for k, v in body.items() if k not in _UNUSED and v is not None}
        if (messages := params.pop("messages", None)) is None:
            raise BadRequestError("the body has no messages; only /v1/chat/completions is served")
    if messages is None:
        if text is None and prompt is None:
            raise BadRequestError("the row has no prompt and no messages")
        if text is None and not any(files.values()):
            raise BadRequestError("the row has no image")
        messages = [{"role": "user", "content": as_text(text) or prompt}]
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise BadRequestError(f"expected a list of messages, got {messages!r:.60}")
    messages = _without_nulls(messages)
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    if any(map(_is_image, parts)) or any(message.get("images") for message in messages):
        # Then a column that no flag names just says where the images are from.
        awaited = {_modality(part) for part in parts if _modality(part) and _source(part) is None}
        files |= {k: [] for k in MODALITIES[1:] if not getattr(columns, k) and k not in awaited}
    return Request(messages, params, _place_files(messages, files))


def _as_messages(prompt: Any) -> list[Any] | None:
    """Trainers' datasets keep messages, or the parts of one, in their `prompt`. Else it is text."""
    value = _without_nulls(_structured(prompt))
    items = _listed(value)
    objects = [item for item in items if isinstance(item, Mapping)]
    if objects == items and all("role" in item for item in objects):
        # A question may well be a JSON object of one's own that has a role.
        return items if items and (isinstance(value, list) or "content" in value) else None
    if isinstance(prompt, str) and _is_own_json(value, objects):
        return None
    if objects and all(isinstance(item, str) or _is_part(item) for item in items):
        parts = ({"text": item} if isinstance(item, str) else item for item in items)
        content = [part if _is_image(part) else {"type": "text", **part} for part in parts]
        return [{"role": "user", "content": content}]
    if isinstance(value, list):  # as JSON text, it would lose its images without a word
        odd = next((item for item in objects if not _is_part(item)), items)
        raise BadRequestError(
            f"the prompt is a list, and {odd!r:.80} is no message or content part in OpenAI's form"
        )
    return None


def _is_own_json(value: Any, objects: list[Mapping[str, Any]]) -> bool:
    """Whether a text cell that parses is still just a question."""
    if not isinstance(value, list):
        return not objects or ("type" not in value and value.keys() != {"text", "image"})
    is_chat = any(_is_part(item) or item.keys() >= {"from", "value"} for item in objects)
    return not is_chat or all(item.keys() == {"text"} for item in objects)


def _is_part(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    if "type" in item:
        return item["type"] in _PARTS
    return item.keys() == {"text"} or "image" in item or "image_url" in item


def _clips_of(record: Mapping[str, Any], columns: Columns, modality: Modality) -> list[Any]:
    """A column that no flag names may hold something else, such as a clip's id."""

    def is_file(cell: Any) -> bool:
        if not isinstance(cell, str):
            return isinstance(cell, bytes | Mapping | Location)
        return is_long_base64(cell) or bool(_FILE_NAME.search(cell[:4096]))

    is_named, kept = getattr(columns, modality), {*map(plain_name, columns.keep)}
    unread = set() if is_named else kept | columns.unread_clips(record.keys())
    names = (name for name in columns.of(modality) if name not in unread)
    cells = (_structured(record.get(name)) for name in names)
    clips = (clip for cell in cells if not _is_blank(cell) for clip in _listed(cell))
    return [clip for clip in clips if is_named or is_file(clip)]


def _place_files(messages: list[Any], files: Mapping[Modality, list[Any]]) -> list[Holder]:
    """The row's files fill the parts that have none. The rest open the first user message."""
    for message in messages:
        if own := message.pop("images", None):  # as in Ollama's API
            _prepend(message, [{"type": "image", "image": image} for image in _listed(own)])
    remaining = {kind: iter(_make_room(messages, kind, files[kind])) for kind in MODALITIES[::-1]}
    holders = []
    for parts in (m["content"] for m in messages if isinstance(m.get("content"), list)):
        for index, part in enumerate(parts):
            if kind := _modality(part):
                if part.get("text"):
                    raise BadRequestError(f"a part has both text and {_A[kind]}; make two of it")
                url = {"url": next(remaining[kind]) if (own := _source(part)) is None else own}
                holders.append((kind, url))
                parts[index] = {"type": f"{kind}_url", f"{kind}_url": url}
    return holders


def _make_room(messages: list[Any], kind: Modality, files: list[Any]) -> list[Any]:
    """Returns those of the files that the messages now have an empty part for."""
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    sources = [_source(part) for parts in lists for part in parts if _modality(part) == kind]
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


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _is_image(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part["type"] in _IMAGE_PARTS if "type" in part else _source(part) is not None


def _modality(part: Any) -> Modality | None:
    if _is_image(part):
        return "image"
    return _CLIP_PARTS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def _source(part: Mapping[str, Any]) -> Any:
    is_clip = str(part.get("type")) in _CLIP_PARTS
    fields = (*_CLIP_PARTS, *_IMAGE_FIELDS) if is_clip else _IMAGE_FIELDS
    # A struct of nulls is left empty.
    source = next((part[name] for name in fields if part.get(name) not in (None, {}, "")), None)
    if part.get("type") == "input_audio" and isinstance(source, Mapping):
        return f"data:;base64,{data}" if isinstance(data := source.get("data"), str) else data
    return source
