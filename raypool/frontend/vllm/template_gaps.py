"""Finds the messages that a chat template leaves out, and moves or refuses them.

Many templates have a branch for each role that they know, and none for any other. Qwen3-VL's also
skips every system message but the first, and Gemma 3's reads only the first part of one. vLLM then
answers without that text.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias
from uuid import uuid4

from raypool.errors import BadRequestError
from raypool.frontend.vllm.messages import is_stub
from raypool.lru import LruCache
from raypool.protocol.keys import fingerprint

Message: TypeAlias = Mapping[str, Any]
Render: TypeAlias = Callable[[list[Message]], Awaitable[object]]
_ALWAYS_SHOWN = ("user", "assistant")
_INSTRUCTIONS = ("system", "developer")
_USUAL_ROLES = (*_INSTRUCTIONS, "tool", "function")
_NEW_PARAGRAPH = {"type": "text", "text": "\n\n"}
_REMEMBERED_PLACES = 1024


class TemplateGaps:
    """Detects text that a chat template drops, by changing the text and rendering again.

    It remembers the places (a role and a position) whose text shows, and does not test them again.
    """

    def __init__(self) -> None:
        self._shown = LruCache[bool](_REMEMBERED_PLACES)

    async def closed(self, messages: list[Message], template: Any, render: Render) -> list[Message]:
        """Rewrite the messages so that the template drops no text. `template` is a cache key."""
        hidden: set[str] = set()  # not cached, as this request's arguments may be the cause

        async def differs(place: Any, changed: Callable[[], list[Message]]) -> bool:
            name = fingerprint({"template": template, "place": place})
            if name not in hidden and not self._shown.use(name):
                if await render(changed()) == await render(messages):
                    hidden.add(name)
                else:
                    self._shown.put(name, True, 1)
            return name not in hidden

        async def is_left_out(index: int) -> bool:
            role, parts = messages[index].get("role"), _parts(messages[index])
            if role in _ALWAYS_SHOWN or not any(map(_is_text, parts)):
                return False
            place = role if role in _USUAL_ROLES else None, index == 0, all(map(_is_text, parts))
            return not await differs(place, lambda: _marked(messages, index))

        async def is_cut_short(index: int) -> bool:
            role, parts = messages[index].get("role"), _parts(messages[index])
            if len(texts := [at for at, part in enumerate(parts) if _words(part)]) < 2:
                return False
            parts[texts[-1]] = _other_words()
            place = role if role in (*_USUAL_ROLES, *_ALWAYS_SHOWN) else None, index == 0, "last"
            return not await differs(place, lambda: _replaced(messages, index, parts))

        references = sorted({str(m.get("role")) for m in messages if _has_reference(m)})
        if references and not await differs(references, lambda: _renamed_tools(messages)):
            messages = [*map(_with_references_as_text, messages)]
        gaps = [index for index in range(len(messages)) if await is_left_out(index)]
        if gaps and all(_can_move(messages[index]) for index in gaps):
            messages = _with_instructions_first(messages, gaps)
            gaps = [0] if await is_left_out(0) else []
        for index in gaps:
            if not _can_move(messages[index]) or index == 0:
                role = messages[index].get("role")
                raise BadRequestError(
                    f"the chat template leaves out a message with the role {role!r:.60}; "
                    "send its content as a user's message, or use another template",
                    param="messages",
                )
        for index in range(len(messages)):
            if await is_cut_short(index):
                messages = _replaced(messages, index, _with_texts_joined(_parts(messages[index])))
        return messages


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or []
    listed = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in listed]


def _words(part: Mapping[str, Any]) -> str:
    return part.get("text") or part.get("refusal") or ""


def _is_text(part: Mapping[str, Any]) -> bool:
    return bool(_words(part) or part.get("thinking"))


def _is_reference(part: Mapping[str, Any]) -> bool:
    return part["type"] == "tool_reference"


def _has_reference(message: Message) -> bool:
    return any(map(_is_reference, _parts(message)))


def _can_move(message: Message) -> bool:
    """Whether this is an instruction without media. Moving media would reorder the items."""
    return message.get("role") in _INSTRUCTIONS and not any(map(is_stub, _parts(message)))


def _marked(messages: list[Message], index: int) -> list[Message]:
    """Return the messages with random text in place of this message's text."""
    parts = [_other_words() if _is_text(part) else part for part in _parts(messages[index])]
    return _replaced(messages, index, parts)


def _other_words() -> dict[str, str]:
    return {"type": "text", "text": uuid4().hex}


def _replaced(messages: list[Message], index: int, parts: list[Any]) -> list[Message]:
    return [*messages[:index], {**messages[index], "content": parts}, *messages[index + 1 :]]


def _with_texts_joined(parts: list[Any]) -> list[Any]:
    """Join the texts into one first part, as vLLM does for a template that takes only strings."""
    text = "\n".join(filter(None, map(_words, parts)))
    return [{"type": "text", "text": text}, *(part for part in parts if not _words(part))]


def _renamed_tools(messages: list[Message]) -> list[Message]:
    return [_with_references(m, lambda part: {**part, "name": uuid4().hex}) for m in messages]


def _with_references_as_text(message: Message) -> Message:
    """Write tool references as text, as vLLM does for a template that takes only strings."""
    return _with_references(message, lambda part: {"type": "text", "text": part["name"]})


def _with_references(message: Message, change: Callable[[Any], Any]) -> Message:
    if not _has_reference(message):
        return message
    return {**message, "content": [change(p) if _is_reference(p) else p for p in _parts(message)]}


def _with_instructions_first(messages: list[Message], gaps: list[int]) -> list[Message]:
    """Merge instructions into one first message, as vLLM does if a template refuses later ones."""
    moved = sorted({*gaps, 0} if messages[0].get("role") in _INSTRUCTIONS else gaps)
    parts = [part for index in moved for part in (_NEW_PARAGRAPH, *_parts(messages[index]))]
    rest = [message for index, message in enumerate(messages) if index not in moved]
    return [{"role": "system", "content": parts[1:]}, *rest]
