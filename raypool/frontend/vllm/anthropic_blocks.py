"""Rewrites an Anthropic Messages request so that vLLM's converter drops no content block.

vLLM's converter skips a block that it does not know, or that is in an unexpected place. So each
block is either rewritten as blocks that vLLM converts, or refused with its path in the request.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from raypool.errors import BadRequestError
from raypool.frontend.vllm.messages import STORES_NO_FILES
from raypool.protocol.media import Part

Block: TypeAlias = Mapping[str, Any]
_CONTENT = ("text", "image", "document", "search_result")
_TAKEN = {
    "a system message": ("text", "tool_addition", "tool_removal"),
    "a user message": (*_CONTENT, "tool_result"),
    "an assistant message": (*_CONTENT, "thinking", "tool_use"),
    "a tool result": (*_CONTENT, "tool_reference"),
    "a document": ("text", "image"),
    "a search result": ("text",),
}
"""The types of block that reach the model from each place."""
_ROLES = {"system": "a system message", "assistant": "an assistant message"}


class AnthropicBlocks:
    """Rewrites one request, and keeps the documents that it takes out of it."""

    def __init__(self) -> None:
        self.documents: dict[str, Part] = {}
        """The documents, by the URL of the image block that replaces each."""

    def rewritten(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the body with its blocks rewritten. vLLM refuses a body that has other faults."""
        body = dict(body)
        if "system" in body:
            body["system"] = self._content(body["system"], _ROLES["system"], "system")
        if isinstance(messages := body.get("messages"), list):
            body["messages"] = [self._message(*each) for each in enumerate(messages)]
        return body

    def _message(self, index: int, message: Any) -> Any:
        if not isinstance(message, Mapping) or "content" not in message:
            return message
        place = _ROLES.get(str(message.get("role")), "a user message")
        content = self._content(message["content"], place, f"messages.{index}.content")
        return {**message, "content": content}

    def _content(self, content: Any, place: str, path: str) -> Any:
        if not isinstance(content, list):
            return content
        converted = (self._block(each, place, f"{path}.{n}") for n, each in enumerate(content))
        return [block for blocks in converted for block in blocks]

    def _block(self, block: Any, place: str, path: str) -> Iterator[Block]:
        kind = block.get("type") if isinstance(block, Mapping) else None
        if kind not in (taken := _TAKEN[place]):
            cause = f"a block of type {kind!r:.60} cannot be read in {place}"
            _refuse(path, f"{cause}, which takes {', '.join(taken)}")
        match kind:
            case "text" | "thinking":
                _string(block, kind, path)
                yield block
            case "tool_reference":
                yield {**block, "tool_name": block.get("name") or _string(block, "tool_name", path)}
            case "image":
                yield _image(block, path)
            case "document":
                yield from self._document(block, path)
            case "search_result":
                yield from _labels(block, "title", "source")
                yield from self._inner(block, "a search result", path)
            case "tool_result":
                content = self._content(block.get("content"), "a tool result", f"{path}.content")
                yield {**block, "content": content}
            case _:
                yield block

    def _document(self, block: Block, path: str) -> Iterator[Block]:
        yield from _labels(block, "title", "context")
        source = _source(block, path)
        if source.get("type") == "text":
            yield _line(_string(source, "data", f"{path}.source"))
        elif source.get("type") == "content":
            yield from self._inner(source, "a document", f"{path}.source")
        else:
            url = f"raypool:document-{len(self.documents)}"
            self.documents[url] = Part(_url(source, f"{path}.source"), is_document=True)
            yield {"type": "image", "source": {"type": "url", "url": url}}

    def _inner(self, holder: Block, place: str, path: str) -> Iterator[Block]:
        if not isinstance(holder.get("content"), list):
            yield _line(_string(holder, "content", path))
            return
        for block in self._content(holder["content"], place, f"{path}.content"):
            yield _line(block["text"]) if block["type"] == "text" else block


def _image(block: Block, path: str) -> Block:
    if "source" not in block and "data" in block:  # as an MCP server returns it
        url = _url({**block, "type": "base64"}, path)
    else:
        url = _url(_source(block, path), f"{path}.source")
    return {"type": "image", "source": {"type": "url", "url": url}}


def _source(block: Block, path: str) -> Block:
    if not isinstance(source := block.get("source"), Mapping):
        _refuse(path, "it has no source")
    return source


def _url(source: Block, path: str) -> str:
    """Turn a source into a URL. It needs no media type, as a file's bytes tell its format."""
    match source.get("type", "base64"):
        case "base64":
            return f"data:;base64,{_string(source, 'data', path)}"
        case "url":
            return _string(source, "url", path) or _refuse(path, "its url is empty")
        case "file":
            _refuse(path, STORES_NO_FILES)
        case other:
            _refuse(path, f"a source of type {other!r:.60} cannot be read; use base64 or url")


def _labels(block: Block, *names: str) -> Iterator[Block]:
    """Yield these fields of a block as text, because Anthropic's models see them too."""
    for name in names:
        if block.get(name):
            yield _line(f"{name.capitalize()}: {block[name]}")


def _line(text: str) -> Block:
    """A text block that ends in a newline, as many chat templates put nothing between blocks."""
    return {"type": "text", "text": f"{text}\n"}


def _string(holder: Block, name: str, path: str) -> str:
    if not isinstance(value := holder.get(name), str):
        _refuse(path, f"its {name} must be a string")
    return value


def _refuse(path: str, cause: str) -> NoReturn:
    raise BadRequestError(f"{path}: {cause}", param=path)
