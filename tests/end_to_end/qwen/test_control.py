"""The routes that watch and steer a server: load, aborts, resets, the docs and the request log."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

import httpx
import pytest

from raypool.frontend.media import RequestMedia
from tests.support.prompts import GREEDY, assert_same, picture, user
from tests.support.routes import CHAT, DIRECT, MESSAGES, post
from tests.support.servers import KEY, wait_until

pytestmark = pytest.mark.slow

A = picture(111, (128, 96))
# Its many samples take an engine seconds, so it still runs when the test acts.
LONG = {"messages": [user("Hi")], "max_tokens": 230, "ignore_eos": True, "n": 8, "temperature": 1}
ABORTS = ["/abort_requests", "/inference/v1/abort_requests"]


@contextmanager
def running(server):
    """A request that an engine is generating: its id, and a function that waits for its end."""
    server.wait()
    with server.http.stream("POST", CHAT, json=LONG | {"stream": True}) as stream:
        chunks = (json.loads(line[6:]) for line in stream.iter_lines() if "{" in line)

        def reasons():
            return {choice["finish_reason"] for c in chunks for choice in c["choices"]} - {None}

        yield next(chunks)["id"], reasons


def test_load_counts_the_requests_being_served(server, stock_qwen):
    def is_idle(each):
        return each.http.get("/load").json() == {"server_load": 0}

    for each in (server, stock_qwen):
        wait_until(partial(is_idle, each), 30)
        with running(each):
            assert each.http.get("/load").json() == {"server_load": 1}
        wait_until(partial(is_idle, each), 30)


@pytest.mark.parametrize("route", ABORTS)
def test_an_abort_ends_a_request_as_in_stock(server, stock_qwen, route):
    def aborted(each):
        with running(each) as (id, reasons):
            response = each.http.post(route, content=json.dumps({"request_ids": [id]}))  # no type
            return response.status_code, response.content and response.json(), reasons()

    ours, theirs = map(aborted, (server, stock_qwen))
    assert ours == theirs and ours[2] == {"abort"}


@pytest.mark.parametrize("route", ABORTS)
async def test_an_abort_works_through_another_front_end_and_spares_others(server, connect, route):
    other = await connect()
    with ThreadPoolExecutor() as threads, running(server) as (id, reasons):
        spared = threads.submit(server.chat, [user("Hi")], max_tokens=60, ignore_eos=True)
        assert (await other.post(route, json={"request_ids": [id]})).status_code == 200
        assert await asyncio.to_thread(reasons) == {"abort"}
    assert spared.result()["choices"][0]["finish_reason"] == "length"


def test_without_ids_every_request_is_aborted_and_later_ones_run(server):
    with running(server) as (_, first), running(server) as (_, second):
        assert server.call("/abort_requests") == {"status": "aborted", "aborted": 2}
        assert first() == second() == {"abort"}
    assert server.chat([user("Hi")], max_tokens=1)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("step", ["start", "use"])
async def test_an_abort_reaches_a_request_before_its_engine_or_while_that_waits_for_rows(
    server, connect, monkeypatch, step
):
    http, original, id = await connect(), getattr(RequestMedia, step), uuid4().hex

    async def aborted_meanwhile(*args, **kwargs):
        await asyncio.to_thread(server.call, "/abort_requests", request_ids=[f"chatcmpl-{id}"])
        return await original(*args, **kwargs)

    monkeypatch.setattr(RequestMedia, step, aborted_meanwhile)
    messages = [user(picture(300 + len(step), (96, 64)))]
    body = {"messages": messages, "max_tokens": 200, "ignore_eos": True, "request_id": id}
    assert (await http.post(CHAT, json=body)).json()["choices"][0]["finish_reason"] == "abort"


def test_the_resets_clear_every_engine_and_leave_the_pools_rows(server, stock_qwen):
    def cached_tokens():
        body = {"messages": [user(A, " word" * 60)], "max_tokens": 1}
        ranks = [{"X-data-parallel-rank": rank} for rank in "01"]
        answers = [server.http.post(CHAT, json=body, headers=rank).json() for rank in ranks]
        return [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]

    cached_tokens()
    assert all(cached_tokens())
    before = server.stats()
    for route in ("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"):
        ours, theirs = (each.http.post(route) for each in (server, stock_qwen))
        assert (ours.status_code, ours.content) == (200, theirs.content)
    assert cached_tokens() == [0, 0]
    after = server.stats()
    assert after["images_encoded"] == before["images_encoded"]
    assert after["cache"]["entries"] == before["cache"]["entries"] > 0


def test_a_prefix_reset_says_that_a_running_request_prevents_it(server, stock_qwen):
    for each in (server, stock_qwen):
        with running(each):
            assert each.http.post("/reset_prefix_cache").json() == {"success": False}
            forced = each.http.post("/reset_prefix_cache?reset_running_requests=true")
            assert forced.json() == {"success": True}


def test_the_pools_reset_recomputes_a_running_request_which_answers_as_before(server):
    body = {"messages": [user(A, "and", picture(112, (64, 160)))], **GREEDY, **DIRECT}
    body |= {"max_tokens": 180}

    def total(counter):
        return sum(engine[counter] for engine in server.stats()["engines"])

    expected, preemptions, tokens = server.chat(**body), total("preemptions"), total("tokens")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(server.chat, **body)
        while total("tokens") == tokens:
            assert not answer.done()
        assert server.call("/v1/pool/reset_cache")["entries_dropped"] >= 2
    assert total("preemptions") > preemptions  # so the reset met it running
    assert_same(answer.result(), expected)


def test_the_docs_describe_the_routes(server, stock_qwen):
    assert "swagger-ui" in httpx.get(f"{server.url}/docs", auth=("anyone", KEY)).text
    ours, theirs = (each.http.get("/openapi.json").json()["paths"] for each in (server, stock_qwen))
    assert "/v1/encode" in ours
    for route in (CHAT, "/v1/responses", "/v1/messages"):
        assert ours[route] == theirs[route]


def test_requests_are_logged(server, stock_qwen):
    for each in (server, stock_qwen):
        id = each.chat([user(A)], max_tokens=3)["id"]
        wait_until(lambda each=each, id=id: f"Received request {id}: params" in each.log, 30)


def test_a_bad_request_logs_a_line_and_no_traceback(server):
    id = post(server, MESSAGES, A[:-40]).headers["x-request-id"]
    wait_until(lambda: f"Request '{id}' to '/v1/messages' failed with 400" in server.log, 30)
    assert "PoolError" not in server.log
