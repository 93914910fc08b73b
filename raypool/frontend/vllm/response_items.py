"""Rewrites a Responses request so that vLLM's converter drops none of its content parts.

vLLM's converter reads only the first part of an assistant's message or of a reasoning item. It
passes on the parts of other input items unchanged, and `messages.py` uses or refuses them.
"""

from collections.abc import Mapping
from typing import Any

from raypool.errors import BadRequestError
from raypool.frontend.vllm.messages import PART_TYPES

_TEXT_FIELDS = {"refusal": "refusal"} | dict.fromkeys(
    ("output_text", "input_text", "text", "reasoning_text", "summary_text"), "text"
)
"""The types of part that hold text, and the field that has it."""


def with_joined_parts(body: Mapping[str, Any]) -> dict[str, Any]:
    """Join the text parts of each assistant or reasoning item. vLLM refuses any other fault."""
    if not isinstance(items := body.get("input"), list):
        return dict(body)
    return {**body, "input": [_item(item, f"input.{n}") for n, item in enumerate(items)]}


def _item(item: Any, path: str) -> Any:
    if not isinstance(item, Mapping):
        return item
    if item.get("type") == "reasoning":
        joined = {"content": "reasoning_text", "summary": "summary_text"}
    elif item.get("role") == "assistant":
        joined = {"content": "output_text"}
    else:
        _check_types(item, path)
        return item
    item = dict(item)
    for field, kind in joined.items():
        if isinstance(parts := item.get(field), list) and parts:
            texts = (_text(part, f"{path}.{field}.{n}") for n, part in enumerate(parts))
            item[field] = [{"type": kind, "text": "\n".join(texts)}]
    return item


def _check_types(item: Mapping[str, Any], path: str) -> None:
    """Refuse a part of unknown type. vLLM's own error would list every other type of input item."""
    if "role" in item:
        field = "content"
    elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
        field = "output"
    else:
        return
    for index, part in enumerate(parts if isinstance(parts := item.get(field), list) else ()):
        if isinstance(part, Mapping) and (kind := part.get("type")) not in (*PART_TYPES, None):
            place, remedy = f"{path}.{field}.{index}", "use input_text, input_image or input_file"
            raise BadRequestError(f"{place}: {kind!r:.60} cannot be read; {remedy}", param=place)


def _text(part: Any, path: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if (field := _TEXT_FIELDS.get(str(kind))) is None:
        cause = f"an assistant's item takes only text; send {kind!r:.60} in a user message"
    elif not isinstance(part.get(field), str):
        cause = f"its {field} must be a string"
    else:
        return part[field]
    raise BadRequestError(f"{path}: {cause}", param=path)
