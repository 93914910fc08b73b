"""Takes the media out of a request for a pooling model, wherever its route keeps them."""

from collections.abc import Callable, Mapping
from typing import Any

from raypool.frontend.context import current_request
from raypool.frontend.vllm.messages import take_media

QUERY_FIELDS = ("query", "queries", "data_1", "text_1")
DOCUMENT_FIELDS = ("documents", "items", "data_2", "text_2")
_FIELDS = ("messages", "input", "inputs", *QUERY_FIELDS, *DOCUMENT_FIELDS)


def hold_pooling_media(body: Mapping[str, Any], takes_embeddings: bool) -> dict[str, Any]:
    """Replace the media of all the body's prompts with stubs, and hold them in the request."""
    request, body = current_request(), _with_images_as_inputs(body)
    fields = [name for name in _FIELDS if name in body]
    holders: list[Any] = []
    for name in fields:
        _each_holder(body[name], holders.append)
    stubbed, request.held = take_media(holders, takes_embeddings)
    request.documents, remaining = body.get("documents"), iter(stubbed)
    return body | {name: _each_holder(body[name], lambda _: next(remaining)) for name in fields}


def _each_holder(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each message, query or document that may have content parts."""
    if isinstance(value, Mapping):
        return change(value)
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int)):  # token ids
        return [_each_holder(each, change) for each in value]
    return value


def _with_images_as_inputs(body: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite the `images` of Cohere's API as its `inputs`, as vLLM would later."""
    images = body.get("images")
    if not (images and isinstance(images, list)) or body.get("inputs") is not None:
        return dict(body)
    parts = ({"type": "image_url", "image_url": {"url": url}} for url in images)
    return {**body, "images": None, "inputs": [{"content": [part]} for part in parts]}
