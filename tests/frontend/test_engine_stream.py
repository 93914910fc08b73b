"""How a front end reads one generation's messages, with vLLM's own outputs."""

import asyncio

import pytest
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput

from raypool.errors import DeadlineError, DiedError
from raypool.frontend.engine_stream import EngineStream
from raypool.protocol.engine import EmbeddingRequest
from raypool.results import Trace


class Stalled:
    """Media whose embeddings never come."""

    new = ()

    async def use(self, key, using):
        raise DeadlineError(f"gave up waiting for {key}")


def output(text, sample=0, reason=None):
    tokens = [*text.encode()]
    logprobs = [{token: Logprob(-1)} for token in tokens]
    completion = CompletionOutput(sample, text, tokens, None, logprobs, finish_reason=reason)
    return RequestOutput("id", None, None, None, [completion], finished=bool(reason))


def stream_of(*values, is_delta=True):
    stream = EngineStream(Stalled(), None, Trace(), is_delta)
    for value in values:
        stream.receive(value)
    return stream, stream.outputs()


async def test_a_reader_that_keeps_up_gets_each_token_and_one_that_lags_gets_them_joined():
    stream, outputs = stream_of(output("a"))
    first = await anext(outputs)
    for value in (output("b"), output("X", sample=1), output("c"), output("d", reason="stop")):
        stream.receive(value)
    stream.end(None)

    (rest,) = [each async for each in outputs]

    assert [sample.text for sample in (*first.outputs, *rest.outputs)] == ["a", "bcd", "X"]
    joined = rest.outputs[0]
    assert (bytes(joined.token_ids), len(joined.logprobs)) == (b"bcd", 3)
    assert (joined.finish_reason, rest.finished) == ("stop", True)


async def test_a_cumulative_output_replaces_the_one_before():
    _, outputs = stream_of(output("a"), output("ab"), is_delta=False)
    assert (await anext(outputs)).outputs[0].text == "ab"


async def test_an_error_comes_after_the_tokens_before_it():
    stream, outputs = stream_of(output("a"))
    stream.end(DiedError("the engine died"))
    assert (await anext(outputs)).outputs[0].text == "a"
    with pytest.raises(DiedError):
        await anext(outputs)


async def test_a_failure_to_supply_embeddings_ends_the_stream():
    _, outputs = stream_of(EmbeddingRequest(0, "the key"))
    with pytest.raises(DeadlineError, match="the key"):
        await asyncio.wait_for(anext(outputs), 30)
