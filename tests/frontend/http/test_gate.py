"""Uploads that are slow, or larger together than the server holds."""

import asyncio

import pytest
from starlette.requests import Request

from raypool import RaypoolError
from raypool.config import RecoveryConfig, ServerConfig
from raypool.frontend.context import current_request
from raypool.frontend.http.gate import Gate
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.pool import Roster

MIB = 1 << 20


class NoSupervisor(PoolClient):
    async def sync(self, check=False):
        pass


@pytest.fixture
async def post():
    async def app(scope, receive, send):
        await Request(scope, receive).body()
        await send({"type": "http.response.start", "status": 200, "headers": []})

    async def post(declared, *sizes):
        """Sends pieces of these sizes, and then stalls if that was less than it declared."""
        pieces, sent = [*sizes], []

        async def receive():
            if not pieces:
                await asyncio.Event().wait()
            body = bytes(pieces.pop(0))
            return {
                "type": "http.request",
                "body": body,
                "more_body": pieces or sum(sizes) < declared,
            }

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": "/"}
        try:
            await gate(scope | {"headers": [(b"content-length", b"%d" % declared)]}, receive, send)
        except RaypoolError as error:
            return error.status
        return sent[0]["status"]

    pool = NoSupervisor(None, Roster(), RecoveryConfig(), waits=False)
    gate = Gate(app, pool, ServerConfig(max_pending_size=4 * MIB, upload_timeout_s=0.2))
    yield post
    pool.close()


async def test_a_stalled_upload_holds_only_what_it_sent_and_times_out(post):
    stalled = [post(512 * MIB, 9) for _ in range(4)]
    assert await asyncio.gather(*stalled, post(2 * MIB, MIB, MIB)) == [408] * 4 + [200]


async def test_what_has_come_counts_against_large_bodies_declared_or_not(post):
    uploads = post(8 * MIB, 4 * MIB), post(2 * MIB, 2 * MIB), post(0, MIB, MIB), post(9, 9)
    assert await asyncio.gather(*uploads) == [408, 429, 429, 200]
    assert await post(8 * MIB, 8 * MIB) == 200


async def test_a_body_is_refused_if_it_would_take_the_total_past_the_limit(post):
    uploads = post(8 * MIB, 3 * MIB), post(2 * MIB, 2 * MIB), post(MIB, MIB)
    assert await asyncio.gather(*uploads) == [408, 429, 200]


async def test_a_body_that_can_never_fit_is_left_to_the_route_and_not_told_to_retry(post):
    assert await asyncio.gather(post(8 * MIB, 3 * MIB), post(3000 * MIB)) == [408, 408]


async def test_a_large_response_leaves_in_pieces_and_counts_until_its_reader_is_given_up():
    events = []

    async def app(scope, receive, send):
        current_request().cleanup.callback(events.append, "freed")
        await send({"type": "http.response.body", "body": bytes(5 * MIB)})

    async def send(message):
        events.append((len(message["body"]), message["more_body"]))
        if len(events) == 2:
            await asyncio.Event().wait()

    pool = NoSupervisor(None, Roster(), RecoveryConfig(), waits=False)
    gate = Gate(app, pool, ServerConfig(upload_timeout_s=0.1))
    with pytest.raises(TimeoutError):
        await gate({"type": "http", "method": "POST", "path": "/", "headers": []}, None, send)
    assert events == [(MIB, True), (MIB, True), "freed"]
    pool.close()
