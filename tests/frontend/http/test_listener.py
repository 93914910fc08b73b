"""Request ids and clients that leave, through a real uvicorn."""

import asyncio
import socket

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, StreamingResponse
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from raypool.config import RecoveryConfig, ServerConfig
from raypool.errors import StartupError
from raypool.frontend.http.adapter import unless_client_leaves
from raypool.frontend.http.gate import Gate
from raypool.frontend.http.listener import Listener, check_port
from raypool.frontend.http.middleware import AsBehindServe
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.pool import Roster
from raypool.supervisor.launcher import Listening


class NoSupervisor(PoolClient):
    async def sync(self, check=False):
        pass


@pytest.fixture
async def served():
    """Its port, and what became of each request."""
    news = asyncio.Queue()

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            news.put_nowait("cancelled")

    async def forever():
        yield "first"
        await work()

    @with_cancellation
    async def as_vllm_does(_, raw_request):
        await work()

    async def answer(request):
        match request.url.path:
            case "/wait":
                await work()
            case "/vllm":
                return await as_vllm_does(None, request)
            case "/stream":
                return StreamingResponse(forever())
        return PlainTextResponse(request.headers["x-request-id"])

    async def app(scope, receive, send):
        request = Request(scope | {"app": Starlette()}, receive)
        news.put_nowait("began")
        try:
            await request.body()
            response = await unless_client_leaves(request, {}, answer)
            await response(scope, receive, send)
            await asyncio.sleep(0.05)  # as work after a response does
        finally:
            news.put_nowait("ended")

    pool = NoSupervisor(None, Roster(), RecoveryConfig(), waits=False)
    gate = Gate(app, pool, ServerConfig())
    server = uvicorn.Server(uvicorn.Config(AsBehindServe(gate), lifespan="off", log_config=None))
    listening = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    serving = asyncio.create_task(server.serve([listening]))
    yield listening.getsockname()[1], news
    server.should_exit = True
    await serving
    assert pool.in_flight == 0 and pool.events.counts["responses", "499"] == 0
    pool.close()


async def test_a_request_has_its_own_id_or_a_new_one_and_outlives_its_response(served):
    port, news = served
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        replies = [await http.post("/", headers=h) for h in ({}, {}, {"X-Request-Id": "mine"})]
        assert (await http.get("/-/healthz")).text == "success"
        assert (await http.get("/-/routes")).json() == {"/": "raypool"}
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert ids == [reply.text for reply in replies] and len({*ids}) == 3 and ids[-1] == "mine"
    assert sorted([await news.get() for _ in range(6)]) == ["began"] * 3 + ["ended"] * 3


@pytest.mark.parametrize("path", ["/wait", "/vllm", "/stream", "/unfinished"])
async def test_a_client_that_leaves_ends_its_request(served, path, caplog):
    port, news = served
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    body, expected = (
        ("wh", ["ended"]) if path == "/unfinished" else ("whole", ["cancelled", "ended"])
    )
    writer.write(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\n{body}".encode())
    assert await news.get() == "began"
    await asyncio.sleep(0.1)  # a body that comes with the disconnect is never handed over
    writer.close()
    assert sorted([await asyncio.wait_for(news.get(), 10) for _ in expected]) == expected
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


async def test_a_cancellation_as_by_ray_serve_reaches_vllms_own_task():
    began, ended = asyncio.Event(), asyncio.Event()

    @with_cancellation
    async def route(_, raw_request):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def answer(request):
        return await route(None, request)

    scope = {"type": "http", "app": Starlette()}
    request = Request(scope, asyncio.Event().wait)
    serving = asyncio.create_task(unless_client_leaves(request, {}, answer))
    await began.wait()
    serving.cancel()
    await asyncio.wait_for(ended.wait(), 10)


async def test_a_port_is_not_shared_with_another_server(served):
    with pytest.raises(StartupError, match="Address already in use"):
        check_port("127.0.0.1", served[0])


def test_a_certificate_that_cannot_be_read_fails_before_the_model_loads(tmp_path):
    tls = {"ssl_certfile": f"{tmp_path}/typo.pem", "ssl_keyfile": f"{tmp_path}/key.pem"}
    with pytest.raises(StartupError, match=r"typo\.pem .* No such file"):
        asyncio.run(Listener.check(None, Listening(Listener, {}, "127.0.0.1", 0, tls)))
