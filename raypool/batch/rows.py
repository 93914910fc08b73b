"""From a record, however its file spelt it, to a chat request whose files are not yet read."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raypool.batch.contents import (
    Holder,
    is_image,
    is_part,
    listed,
    modality_of,
    place_files,
    source_of,
)
from raypool.batch.settings import Columns, plain_name
from raypool.errors import BadRequestError
from raypool.media.sources import is_long_base64
from raypool.protocol.media import MODALITIES, Modality

_FILE_NAME = re.compile(r"^\s*(data:|\w+://)|\.\w?[a-z]\w{1,2}\s*$", re.I)
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_UNUSED = ("stream", "stream_options")


@dataclass(frozen=True)
class Request:
    """The chat request for one row. Its `holders` point to the media that is still to be read."""

    messages: list[Any]
    params: dict[str, Any]
    holders: list[Holder]

    def put_in(self, files: list[bytes]) -> None:
        """Put the files that have been read into the messages."""
        for (_, holder), file in zip(self.holders, files, strict=True):
            holder["url"] = file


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
    images = [image for cell in cells if not _is_blank(cell) for image in listed(cell)]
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
    has_own = text is not None or ("custom_id" not in record and any(files.values()))
    # Beside a question of the row's own, text in `body` is an email's or the like, and stays text.
    body = record.get("body") if has_own else _structured(record.get("body"))
    if messages is None and isinstance(body, Mapping) and not (columns.prompt and text):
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
    if any(map(is_image, parts)) or any(message.get("images") for message in messages):
        # Then a column that no flag names just says where the images are from.
        awaited = {
            modality_of(part) for part in parts if modality_of(part) and source_of(part) is None
        }
        files |= {k: [] for k in MODALITIES[1:] if not getattr(columns, k) and k not in awaited}
    return Request(messages, params, place_files(messages, files))


def _as_messages(prompt: Any) -> list[Any] | None:
    """Trainers' datasets keep messages, or the parts of one, in their `prompt`. Text stays text."""
    if isinstance(prompt, Mapping) and (
        modality_of(prompt) or isinstance(prompt.get("content"), list)
    ):
        raise BadRequestError("the prompt is one message or content part; put it in a list")
    if not isinstance(prompt, list) or not (items := _without_nulls(prompt)):
        return None
    objects = [item for item in items if isinstance(item, Mapping)]
    if objects == items and all("role" in item for item in objects):
        return items
    if objects and all(isinstance(item, str) or is_part(item) for item in items):
        parts = ({"text": item} if isinstance(item, str) else item for item in items)
        content = [part if is_image(part) else {"type": "text", **part} for part in parts]
        return [{"role": "user", "content": content}]
    # As JSON text, it would lose its images without a word.
    odd = next((item for item in objects if not is_part(item)), items)
    raise BadRequestError(
        f"the prompt is a list, and {odd!r:.80} is no message or content part in OpenAI's form"
    )


def _clips_of(record: Mapping[str, Any], columns: Columns, modality: Modality) -> list[Any]:
    """A column that no flag names may hold something else, such as a clip's id."""

    def is_file(cell: Any) -> bool:
        if not isinstance(cell, str):
            return isinstance(cell, bytes | Mapping | tuple)
        return is_long_base64(cell) or bool(_FILE_NAME.search(cell[:4096]))

    is_named, kept = getattr(columns, modality), {*map(plain_name, columns.keep)}
    unread = set() if is_named else kept | columns.unread_clips(record.keys())
    names = (name for name in columns.of(modality) if name not in unread)
    cells = (_structured(record.get(name)) for name in names)
    clips = (clip for cell in cells if not _is_blank(cell) for clip in listed(cell))
    return [clip for clip in clips if is_named or is_file(clip)]
