"""Takes the media out of a request for a pooling model, wherever its route keeps them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raypool.errors import BadRequestError, about_prompt
from raypool.frontend.context import current_request
from raypool.frontend.vllm.messages import take_media
from raypool.protocol.media import Part

QUERY_FIELDS = ("query", "queries", "data_1", "text_1")
DOCUMENT_FIELDS = ("documents", "items", "data_2", "text_2")
_FIELDS = dict.fromkeys(("messages", "input", "inputs"), "input")
_FIELDS |= dict.fromkeys(QUERY_FIELDS, "query") | dict.fromkeys(DOCUMENT_FIELDS, "document")
"""The fields that may hold content, each with the word for one of its entries."""


def hold_pooling_media(route: str, body: Mapping[str, Any], takes_embeddings: bool) -> Any:
    """Replace the media of all the body's prompts with stubs, and hold them in the request."""
    held: dict[str, Part] = {}

    def stubbed(entry: Any, name: str | None) -> Any:
        """An entry is a conversation, or an object with `content`. Anything else has no media."""
        if isinstance(entry, Mapping):
            return stubbed([entry], name)[0]
        if not (entry and isinstance(entry, list) and isinstance(entry[0], Mapping)):
            return entry
        try:
            messages, parts = take_media(entry, takes_embeddings, first=len(held))
        except BadRequestError as error:
            raise about_prompt(name, error) from None
        held.update({url: replace(part, prompt_name=name) for url, part in parts.items()})
        return messages

    request = current_request()
    request.held, request.documents = held, body.get("documents")
    body = _with_images_as_inputs(body) if route == "/v2/embed" else dict(body)
    for field, word in _FIELDS.items():
        if field in body and _has_several_entries(body[field]):
            entries = enumerate(body[field], 1)
            body[field] = [stubbed(entry, f"{word} {number}") for number, entry in entries]
        elif field in body:
            body[field] = stubbed(body[field], None)
    return body


def _has_several_entries(value: Any) -> bool:
    """A list of token ids or of messages is one entry."""
    if not (value and isinstance(value, list)):
        return False
    return not (
        isinstance(first := value[0], int) or (isinstance(first, Mapping) and "role" in first)
    )


def _with_images_as_inputs(body: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite the `images` of Cohere's API as its `inputs`, as vLLM would later."""
    images = body.get("images")
    if not (images and isinstance(images, list)) or body.get("inputs") is not None:
        return dict(body)
    parts = ({"type": "image_url", "image_url": {"url": url}} for url in images)
    return {**body, "images": None, "inputs": [{"content": [part]} for part in parts]}
