"""Two listeners on one port, before two engines, with a collector for their traces."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.backends import WIDTH, file
from tests.support.checkpoints import text_model
from tests.support.prompts import user
from tests.support.servers import alive, raypool_serve, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]
CHAT = "/v1/chat/completions"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for scope in (scope for each in request.resource_spans for scope in each.scope_spans):
            self.spans += scope.spans
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    server, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("listeners")
    args = {"kv_cache_memory_bytes": "64M", "otlp_traces_endpoint": collector.address}
    config = {
        "model": text_model(folder, WIDTH),
        "encoder": {"backend": "tests.support.backends:Patterned"},
        "engine": {"replicas": 2, "threads": 1, "args": args},
        "server": {"replicas": 2},
    }
    with raypool_serve(config, folder) as server:
        wait_until(lambda: "Serving" in server.log)
        yield server


def ask(server, *messages, **options):
    """On a new connection. Returns the listener that had it."""
    body = {"messages": messages, "max_tokens": 1}
    with httpx.Client(base_url=server.url, timeout=120) as http:
        response = http.post(CHAT, json=body, **options)
        assert response.status_code == 200, response.text
        ours = response.extensions["network_stream"].get_extra_info("client_addr")
        return next(each.pid for each in psutil.net_connections() if each.raddr == ours)


def has_closed_its_files(process):
    """It shows as a zombie once its first thread has ended, but listens until the last has."""
    try:
        return not alive([process]) and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def served(server):
    return [engine["requests"] for engine in server.stats()["engines"]]


def test_a_conversation_returns_to_its_engine_through_either_listener(server):
    before, history, listeners = served(server), [user("word " * 100)], set()
    for turn in range(24):
        listeners.add(ask(server, *history, user(f"Turn {turn}")))
    assert listeners == {listener["pid"] for listener in server.stats()["listeners"]}
    assert sorted(now - then for then, now in zip(before, served(server), strict=True)) == [0, 24]


def test_one_listeners_requests_are_load_to_the_other(server):
    long = {"messages": [user("Hi")], "max_tokens": 4000, "ignore_eos": True}
    with server.unanswered(CHAT, **long):
        wait_until(lambda: any(engine["running"] for engine in server.stats()["engines"]))
        before, busy = served(server), [e["running"] for e in server.stats()["engines"]].index(1)
        for number in range(12):
            ask(server, user(f"{number}"))
        assert served(server)[busy] == before[busy]
    wait_until(lambda: not any(engine["running"] for engine in server.stats()["engines"]), 30)


def test_the_pools_stages_stand_in_the_clients_trace_beside_vllms_span(server, collector):
    trace, parent = "ab" * 16, "cd" * 8
    ask(server, user(file(1), "What?"), headers={"traceparent": f"00-{trace}-{parent}-01"})

    def arrived():
        spans = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        return {"llm_request", "raypool.request"} <= spans.keys() and spans

    spans = wait_until(arrived, 60)
    root = spans["raypool.request"]
    assert root.parent_span_id.hex() == parent
    stages = [f"raypool.{stage}" for stage in ("read", "prepare", "render", "start", "supply")]
    assert {spans[name].parent_span_id for name in (*stages, "llm_request")} == {root.span_id}
    starts = [spans[name].start_time_unix_nano for name in stages]
    assert starts == sorted(starts)


def test_text_is_served_while_the_router_is_frozen(server):
    router = psutil.Process(server.stats()["router"]["pid"])
    router.suspend()
    try:
        ask(server, user("Hi"), timeout=10)
    finally:
        router.resume()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_listener_is_ended_and_the_other_serves_until_it_is_replaced(server, how):
    lost, other = (psutil.Process(each["pid"]) for each in server.stats()["listeners"])
    os.kill(lost.pid, how)
    wait_until(lambda: has_closed_its_files(lost), 90)
    assert ask(server, user("Hi")) == other.pid
    new = wait_until(lambda: {ask(server, user("Hi"))} - {other.pid}, 120)
    server.http = httpx.Client(base_url=server.url, timeout=60)
    stats = server.stats()
    assert new == {stats["listeners"][0]["pid"]}
    assert stats["recent"][0]["what"] == "listener 0 replaced"
