"""Every content part that the SDKs define is used or refused, in every place of every API.

A request goes through vLLM's own request classes, converters and renderer. Each text and file in a
part is a word of its own, which must be in the prompt or among the items for the pool.
"""

import json
import re
from collections.abc import Iterable
from itertools import count
from typing import Literal, Required, get_args, get_origin

import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_input_messages
from vllm.renderers import ChatParams

from raypool import BadRequestError, Config
from raypool.encoders.registry import resolve
from raypool.frontend.context import new_request
from raypool.frontend.vllm.layer import OpenAILayer
from raypool.frontend.vllm.messages import take_media, with_listed_parts, write_markers
from raypool.protocol.encoder import EncoderInfo
from raypool.protocol.pool import PoolInfo
from raypool.vllm_compat.errors import translated
from tests.support.routes import CHAT, MESSAGES, RESPONSES

pytestmark = pytest.mark.slow

EVERYTHING = ChatParams(
    chat_template="{{ messages | tojson }}",
    chat_template_content_format="openai",
    chat_template_kwargs={"tokenize": False},
)
NESTED = ("content", "output", "source", "summary")
CONTENT = {
    *NESTED,
    *("text", "refusal", "thinking", "data", "title", "context", "tool_name", "input", "arguments"),
    *("url", "image_url", "audio_url", "input_audio", "file", "file_data", "file_url", "file_id"),
    *("audio", "function_call", "encrypted_content"),
}
WORDS = (f"word{number}x" for number in count())


def values(kind, is_content):
    """A value for each form that this type has."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        return samples(kind, is_content)
    if origin is Literal:
        return [arguments[0]]
    if origin in (list, Iterable):
        return [[each] for each in values(arguments[0], is_content)]
    if dict in (kind, origin):
        return [{"a": next(WORDS) if is_content else "b"}]
    if arguments and origin is not None and "Sequence" not in str(origin):
        return [v for each in arguments if each is not type(None) for v in values(each, is_content)]
    if kind is str:
        return [next(WORDS) if is_content else "a"]
    return [[] if arguments else 1]


def samples(record, is_content=True):
    """The required fields in their first forms, and then each other form of each content."""
    hints, marked = get_type_hints(record), get_type_hints(record, include_extras=True)
    required = {name for name in hints if "Required[" in str(marked[name]) or name == "type"}
    required |= {name for name in hints if get_origin(marked[name]) is Required}
    forms = {
        name: values(kind, is_content and name in CONTENT)
        for name, kind in hints.items()
        if name in required or (is_content and name in CONTENT)
    }
    if "arguments" in forms and hints["arguments"] is str:
        forms["arguments"] = [json.dumps({"a": next(WORDS)})]
    least = {name: forms[name][0] for name in required}
    others = [least | {name: v} for name in forms for v in forms[name][name in required :]]
    return [least, *others] if is_content else [least]


def part_types(kind, found, is_part=False):
    if is_typeddict(kind) and kind not in found:
        found[kind] = is_part
        for name, inner in get_type_hints(kind).items():
            if name in NESTED:
                part_types(inner, found, name != "source")
    for inner in get_args(kind):
        part_types(inner, found, is_part)
    return [record for record, is_part in found.items() if is_part]


def every_part():
    roots = MessageParam | BetaMessageParam | ChatCompletionMessageParam | ResponseInputItemParam
    parts = [part for record in part_types(roots, {}) for part in samples(record)]
    from_mcp = [
        {"type": "image", "data": next(WORDS), "mimeType": "image/png"},
        {"type": "audio", "data": next(WORDS), "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a", "text": next(WORDS)}},
    ]
    # The beta blocks mostly repeat the others.
    return [*{re.sub(r"word\d+x", "", repr(part)): part for part in parts + from_mcp}.values()]


def message(role, field="messages", **fields):
    return lambda parts: {field: [{"role": role, "content": parts, **fields}]}


def item(kind, field, **fields):
    return lambda parts: {"input": [{"type": kind, field: parts, **fields}]}


def within(kind, role="user", **fields):
    return lambda parts: message(role)([{"type": kind, "content": parts, **fields}])


def in_a_document(parts):
    return message("user")([{"type": "document", "source": {"type": "content", "content": parts}}])


TEXTS = {"text", "input_text", "output_text", "refusal"}
IN_CHAT = TEXTS | {"thinking", "image_url", "input_image", "input_audio", "file", "input_file"}
INPUTS, BLOCKS = {"input_text", "input_image", "input_file"}, {"text", "image"}
DOCUMENTS = BLOCKS | {"document", "search_result"}
# Each place, and the types that must be used there in at least one form.
PLACES = {
    **{
        (CHAT, role): (message(role, name="a", tool_call_id="a"), IN_CHAT)
        for role in ("system", "developer", "user", "assistant", "tool", "function")
    },
    **{
        (RESPONSES, role): (message(role, "input"), INPUTS)
        for role in ("system", "developer", "user")
    },
    (RESPONSES, "assistant"): (message("assistant", "input"), TEXTS),
    (RESPONSES, "output"): (item("message", "content", role="assistant", id="a"), TEXTS),
    (RESPONSES, "reasoning"): (item("reasoning", "content"), {"reasoning_text"}),
    (RESPONSES, "summary"): (item("reasoning", "summary"), {"summary_text"}),
    (RESPONSES, "function"): (
        item("function_call_output", "output", call_id="a"),
        INPUTS | {"input_audio"},
    ),
    (RESPONSES, "function, with an id"): (
        item("function_call_output", "output", call_id="a", id="a", status="completed"),
        INPUTS,
    ),
    (RESPONSES, "custom tool"): (item("custom_tool_call_output", "output", call_id="a"), INPUTS),
    (MESSAGES, "top"): (lambda parts: {"system": parts, **message("user")("a")}, {"text"}),
    (MESSAGES, "system"): (message("system"), {"text"}),
    (MESSAGES, "user"): (message("user"), DOCUMENTS | {"tool_result"}),
    (MESSAGES, "assistant"): (message("assistant"), DOCUMENTS | {"thinking", "tool_use"}),
    (MESSAGES, "tool"): (within("tool_result", tool_use_id="a"), DOCUMENTS | {"tool_reference"}),
    (MESSAGES, "assistant's tool"): (within("tool_result", "assistant"), set()),
    (MESSAGES, "search"): (within("search_result", title="a", source="a"), {"text"}),
    (MESSAGES, "document"): (in_a_document, BLOCKS),
}


@pytest.fixture(scope="module")
def layer(qwen):
    info = PoolInfo(resolve(Config(model=qwen)), EncoderInfo((), None, None, 8), None)
    yield (layer := OpenAILayer(info))
    layer.prompts.close()


async def seen(layer, route, body):
    """The prompt, and the items that the pool is given. `None` if the request is refused."""
    try:
        with new_request() as request, translated():
            body = layer.hold_content(route, {"model": "a", "max_tokens": 1} | body)
            if route == RESPONSES:
                messages = construct_input_messages(request_input=ResponsesRequest(**body).input)
            elif route == MESSAGES:
                parsed = AnthropicMessagesRequest(**body)
                messages = AnthropicServingMessages.to_chat_completion_request(parsed).messages
            else:
                messages = ChatCompletionRequest(**body).messages
            stubbed, items = take_media(map(with_listed_parts, messages), held=request.held)
            render = layer.prompts.renderer.render_messages_async
            _, prompt = await render(write_markers(stubbed, "<item>"), EVERYTHING)
    except BadRequestError:
        return None
    assert prompt["prompt"].count("<item>") == len(items)
    return prompt["prompt"] + repr([*items.values()])


def words(value):
    return re.findall(r"word\d+x", repr(value))


@pytest.mark.parametrize(("route", "place"), PLACES)
async def test_a_part_is_used_or_refused(layer, route, place):
    body_with, expected = PLACES[route, place]
    used, dropped = set(), []
    for part in every_part():
        twin = json.loads(json.dumps(part).replace("word", "word0"))
        for parts in ([part], [part, twin]):
            if (shown := await seen(layer, route, body_with(parts))) is None:
                continue
            used.add(part["type"])
            is_ignored = not words(parts) and shown == await seen(layer, route, body_with([]))
            if is_ignored or not all(word in shown for word in words(parts)):
                dropped.append(parts)
    assert not dropped
    assert used >= expected


@pytest.mark.parametrize(
    ("route", "field", "kind"),
    [(CHAT, "messages", ChatCompletionMessageParam), (RESPONSES, "input", ResponseInputItemParam)],
    ids=["chat", "responses"],
)
async def test_a_whole_message_or_item_is_used_or_refused(layer, route, field, kind):
    dropped, used = [], 0
    for each in values(kind, True):
        if "refusal" in each:
            each["content"] = next(WORDS)
        if each.get("type") == "reasoning" and "content" in each:
            each["summary"] = []  # which only restates the content
        shown = await seen(layer, route, {field: [each]})
        used += shown is not None
        if shown is not None and not all(word in shown for word in words(each)):
            dropped.append(each)
    assert not dropped and used > 10


def test_a_refusal_names_the_block_and_its_place(layer):
    body = PLACES[MESSAGES, "tool"][0]([{"type": "text", "text": "a"}, {"type": "audio"}])
    cause = r"messages\.0\.content\.0\.content\.1: .* 'audio' cannot be read in a tool result"
    with new_request(), pytest.raises(BadRequestError, match=cause):
        layer.hold_content(MESSAGES, body)
