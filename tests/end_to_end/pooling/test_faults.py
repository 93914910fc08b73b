"""Overload, cancellation and kills, for requests of many prompts."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.pooling import is_close, reranker, scores_of, serving
from tests.support.prompts import part, picture
from tests.support.servers import wait_until
from tests.support.wire import refusal

pytestmark = [pytest.mark.slow, pytest.mark.extended]

PAGE_COST, MAX_QUEUED_COST = 80, 200
_seeds = itertools.count(100)


@pytest.fixture(scope="module")
def server(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    config = {
        "engine": {"replicas": 2, "threads": 1},
        "router": {"encode_on": "encoders", "max_queued_cost": MAX_QUEUED_COST},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        with serving(*reranker(qwen, folder), folder, **config) as server:
            server.call("/rerank", **new_pages(1))  # from which the router knows a page's cost
            yield server


@pytest.fixture(autouse=True)
def whole(server):
    def is_whole():
        stats = server.stats()
        is_ready = all(a["state"] == "ready" for a in (*stats["encoders"], *stats["engines"]))
        return is_ready and not stats["router"]["admitted_cost"]

    wait_until(is_whole)


def new_pages(count):
    documents = [{"content": [part(picture(next(_seeds)))]} for _ in range(count)]
    return {"query": "Shapes?", "documents": documents, "return_documents": False}


def running(server):
    return [engine["running"] for engine in server.stats()["engines"]]


@contextmanager
def frozen_encoder(server):
    """The router's figures stay fresh, although /v1/pool waits a moment for the encoder."""
    encoder = psutil.Process(server.stats()["encoders"][0]["pid"])
    encoder.suspend()
    try:
        yield encoder
    finally:
        if encoder.is_running():
            encoder.resume()


def test_a_request_larger_than_the_queue_is_admitted_whole(server):
    body = server.call("/rerank", **new_pages(40))
    assert len(body["results"]) == 40 and 40 * PAGE_COST > 10 * MAX_QUEUED_COST


def test_a_full_queue_is_a_429_while_text_and_cached_pages_are_served(server):
    expected = scores_of(server.call("/rerank", **(cached := new_pages(2))))
    with ThreadPoolExecutor() as threads, frozen_encoder(server):
        admitted = threads.submit(server.call, "/rerank", **new_pages(3))
        wait_until(lambda: sum(running(server)) == 3, 60)
        refused = server.http.post("/rerank", json=new_pages(2))
        assert server.call("/rerank", query="Fruit?", documents=["A pear."])["results"]
        assert is_close(scores_of(server.call("/rerank", **cached)), expected)
    assert "router.max_queued_cost" in refusal(refused, 429) and refused.headers["retry-after"]
    assert len(admitted.result()["results"]) == 3


def test_a_client_that_leaves_frees_all_its_prompts(server):
    with frozen_encoder(server):
        with server.unanswered("/rerank", **new_pages(3)):
            wait_until(lambda: sum(running(server)) == 3, 60)
        wait_until(lambda: not any(running(server)) and not server.stats()["router"]["waiters"], 30)


def test_an_aborted_request_gets_an_error_and_not_an_empty_score(server):
    with ThreadPoolExecutor() as threads, frozen_encoder(server):
        aborted = threads.submit(server.http.post, "/rerank", json=new_pages(2))
        wait_until(lambda: sum(running(server)) == 2, 60)
        server.call("/abort_requests")
        assert "aborted" in refusal(aborted.result(), 503)


@pytest.mark.parametrize("role", ["encoders", "engines", "router"])
def test_a_request_outlives_a_killed_actor(server, role):
    body = new_pages(3)
    with ThreadPoolExecutor() as threads, frozen_encoder(server):
        answer = threads.submit(server.call, "/rerank", **body)
        wait_until(lambda: sum(running(server)) == 3, 60)
        stats = server.stats()
        actors = {"router": stats["router"], "encoders": stats["encoders"][0]}
        actors["engines"] = max(stats["engines"], key=lambda engine: engine["running"])
        os.kill(actors[role]["pid"], signal.SIGKILL)
    scores = scores_of(answer.result())
    server.call("/v1/pool/reset_cache")
    assert is_close(scores, scores_of(server.call("/rerank", **body)))
