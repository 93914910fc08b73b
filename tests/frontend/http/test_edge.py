"""Request ids and clients that leave, through a real uvicorn."""

import asyncio
import socket

import httpx
import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, StreamingResponse

from raypool.errors import StartupError
from raypool.frontend.http.edge import Edge
from raypool.frontend.http.listener import Listener, check_port
from raypool.supervisor.launcher import Listening


@pytest.fixture
async def served():
    """Its port, and what became of each request."""
    news = asyncio.Queue()

    async def forever():
        yield "first"
        await asyncio.Event().wait()

    async def app(scope, receive, send):
        request = Request(scope, receive)
        news.put_nowait("began")
        try:
            await request.body()
            if scope["path"] == "/wait":
                await asyncio.Event().wait()
            whole = PlainTextResponse(request.headers["x-request-id"])
            response = StreamingResponse(forever()) if scope["path"] == "/stream" else whole
            await response(scope, receive, send)
            await asyncio.sleep(0.05)  # as work after a response does
            news.put_nowait("ended")
        except asyncio.CancelledError:
            news.put_nowait("cancelled")
            raise

    server = uvicorn.Server(uvicorn.Config(Edge(app), lifespan="off", log_config=None))
    listening = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    serving = asyncio.create_task(server.serve([listening]))
    yield listening.getsockname()[1], news
    server.should_exit = True
    await serving


async def test_a_request_has_its_own_id_or_a_new_one_and_outlives_its_response(served):
    port, news = served
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        replies = [await http.post("/", headers=h) for h in ({}, {}, {"X-Request-Id": "mine"})]
        assert (await http.get("/-/healthz")).text == "success"
        assert (await http.get("/-/routes")).json() == {"/": "raypool"}
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert ids == [reply.text for reply in replies] and len({*ids}) == 3 and ids[-1] == "mine"
    assert sorted([await news.get() for _ in range(6)]) == ["began"] * 3 + ["ended"] * 3


@pytest.mark.parametrize(("path", "body"), [("/wait", "whole"), ("/stream", "whole"), ("/", "wh")])
async def test_a_client_that_leaves_cancels_its_request(served, path, body):
    port, news = served
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\n{body}".encode())
    assert await news.get() == "began"
    writer.close()
    assert await asyncio.wait_for(news.get(), 10) == "cancelled"


async def test_a_port_is_not_shared_with_another_server(served):
    with pytest.raises(StartupError, match="Address already in use"):
        check_port("127.0.0.1", served[0])


def test_a_certificate_that_cannot_be_read_fails_before_the_model_loads(tmp_path):
    tls = {"ssl_certfile": f"{tmp_path}/typo.pem", "ssl_keyfile": f"{tmp_path}/key.pem"}
    with pytest.raises(StartupError, match=r"typo\.pem .* No such file"):
        asyncio.run(Listener.check(None, Listening(Listener, "127.0.0.1", 0, tls, {})))
