"""/v1/responses and /v1/messages through their makers' SDKs, against stock vLLM."""

import json

import anthropic
import openai
import pytest

from tests.support.prompts import picture
from tests.support.routes import DIRECT, messages_part, responses_part
from tests.support.servers import KEY, wait_until

pytestmark = pytest.mark.slow

A, B = picture(81, (128, 96)), picture(82, (128, 96))
ASK = "What is this?"
# One value, or random weights would fill the arguments with white space.
SIZE = {"type": "object", "const": {"size": "big"}}


def openai_client(server, key=KEY):
    server.wait()
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key=KEY):
    """It sends `x-api-key`. Stock vLLM reads only `Authorization`."""
    server.wait()
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def responses(server, stock_qwen):
    return openai_client(server).responses, openai_client(stock_qwen).responses


@pytest.fixture(scope="module")
def messages(server, stock_qwen):
    theirs = anthropic.Anthropic(base_url=stock_qwen.url, auth_token=KEY, max_retries=0)
    return anthropic_client(server).messages, theirs.messages


def response_to(*contents, **fields):
    turn = {"role": "user", "content": [*map(responses_part, contents)]}
    request = {"model": "tiny", "input": [turn], "temperature": 0, "max_output_tokens": 8}
    return request | {"extra_body": DIRECT} | fields


def message_to(*contents, **fields):
    turn = {"role": "user", "content": [*map(messages_part, contents)]}
    request = {"model": "tiny", "messages": [turn], "max_tokens": 8}
    return request | {"extra_body": DIRECT | {"temperature": 0}} | fields


def summary(response):
    usage = response.usage
    return response.status, response.output_text, usage.input_tokens, usage.output_tokens


def test_a_response_streams_stocks_events(responses):
    def streamed(api):
        events = [*api.create(**response_to(A, ASK, instructions="Be brief."), stream=True)]
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert [event.sequence_number for event in events] == [*range(len(events))]
        return [*dict.fromkeys(event.type for event in events)], text, summary(events[-1].response)

    ours, theirs = map(streamed, responses)
    assert ours == theirs and ours[1]


def test_a_response_calls_a_tool_and_sees_the_image_that_it_returns(responses):
    tools = {"tools": [{"type": "function", "name": "zoom", "parameters": SIZE, "strict": True}]}

    def two_turns(api, shown):
        request = response_to(A, ASK, **tools)
        forced = {"tool_choice": {"type": "function", "name": "zoom"}, "max_output_tokens": 90}
        first = api.create(**request | forced)
        call = next(item for item in first.output if item.type == "function_call")
        result = {"type": "function_call_output", "call_id": call.call_id}
        history = [*request["input"], call, result | {"output": [responses_part(shown)]}]
        second = api.create(**request | {"input": history, "tool_choice": "none"})
        return call.name, json.loads(call.arguments), summary(second)

    ours, theirs = (two_turns(api, B) for api in responses)
    assert ours == theirs and ours[0] == "zoom"
    assert two_turns(responses[0], A) != ours


def test_a_stored_response_is_retrieved_and_continued_with_its_image(responses):
    def continued(api, file):
        first = api.create(**response_to(file, ASK))
        assert summary(api.retrieve(first.id)) == summary(first)
        return summary(api.create(**response_to("And?", previous_response_id=first.id)))

    ours, theirs = (continued(api, A) for api in responses)
    assert ours == theirs != continued(responses[0], B)


def test_a_background_response_finishes_or_is_cancelled(responses, server):
    api, expected = responses[0], responses[1].create(**response_to(A, ASK))

    def settled(response):
        wait_until(lambda: api.retrieve(response.id).status not in ("queued", "in_progress"), 60)
        return api.retrieve(response.id)

    assert summary(settled(api.create(**response_to(A, ASK), background=True))) == summary(expected)
    beyond = {"extra_headers": {"X-data-parallel-rank": "2"}, "background": True}
    assert settled(api.create(**response_to(A, ASK), **beyond)).status == "failed"

    many = DIRECT | {"ignore_eos": True}
    long = api.create(**response_to("Hi", max_output_tokens=230, extra_body=many), background=True)
    assert api.cancel(long.id).status == "cancelled"
    wait_until(lambda: not any(engine["running"] for engine in server.stats()["engines"]), 30)
    assert api.retrieve(long.id).status == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
def test_the_errors_of_responses_are_openais(responses, stream):
    for api in responses:
        with pytest.raises(openai.NotFoundError):
            api.create(**response_to("Hi", model="other"), stream=stream)
        with pytest.raises(openai.NotFoundError):
            api.create(**response_to("Hi", previous_response_id="resp_0"), stream=stream)
        with pytest.raises(openai.BadRequestError) as broken:
            api.create(**response_to(A[:-40]), stream=stream)
        assert broken.value.type == "BadRequestError"


def test_each_sdk_knows_a_wrong_key(server):
    with pytest.raises(openai.AuthenticationError):
        openai_client(server, "wrong").responses.create(**response_to("Hi"))
    with pytest.raises(anthropic.AuthenticationError) as refused:
        anthropic_client(server, "wrong").messages.create(**message_to("Hi"))
    assert refused.value.body["error"]["type"] == "authentication_error"


def told(message):
    blocks = [
        block.model_dump(include={"type", "text", "name", "input"}) for block in message.content
    ]
    return blocks, message.stop_reason, message.usage.output_tokens


def test_a_message_streams_stocks_events(messages):
    def streamed(api):
        with api.stream(**message_to(A, ASK, system="Be brief.")) as stream:
            kinds = [*dict.fromkeys(event.type for event in stream)]
            return kinds, told(stream.get_final_message())

    ours, theirs = map(streamed, messages)
    assert ours == theirs
    assert ours[1] == told(messages[0].create(**message_to(A, ASK, system="Be brief.")))


def test_a_message_calls_a_tool_and_sees_the_image_that_it_returns(messages):
    tools = [{"name": "zoom", "input_schema": SIZE, "strict": True}]

    def two_turns(api, shown):
        request = message_to(A, ASK, tools=tools)
        forced = {"tool_choice": {"type": "tool", "name": "zoom"}, "max_tokens": 90}
        first = api.create(**request | forced)
        call = next(block for block in first.content if block.type == "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [messages_part(shown)]}
        history = [*request["messages"], {"role": "assistant", "content": [call]}]
        history.append({"role": "user", "content": [result]})
        second = api.create(**request | {"messages": history})
        # Counted last: stock vLLM fails to generate from an image that it has only counted.
        count = api.count_tokens(model="tiny", messages=history, tools=tools).input_tokens
        return told(first), told(second), count

    ours, theirs = (two_turns(api, B) for api in messages)
    assert ours == theirs
    assert two_turns(messages[0], A) != ours


@pytest.mark.parametrize("stream", [False, True])
def test_the_errors_of_messages_are_anthropics(messages, stream):
    failures = {
        anthropic.NotFoundError: message_to("Hi", model="other"),
        anthropic.BadRequestError: message_to(A[:-40]),
    }
    for kind, request in failures.items():
        bodies = []
        for api in messages:
            with pytest.raises(kind) as failure:
                api.create(**request, stream=stream)
            bodies.append((failure.value.body["type"], failure.value.body["error"]["type"]))
        assert bodies[0] == bodies[1]
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as failure:
        messages[0].create(**message_to("Hi", max_tokens=0), stream=stream)
    assert failure.value.body["error"]["type"] == "invalid_request_error"
