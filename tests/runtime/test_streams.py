"""Streams over ZeroMQ, from an actor on Ray whose steps each give every stream one value."""

import asyncio
import os
import pickle
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import ray
import zmq
import zmq.asyncio

from raypool import BadRequestError
from raypool.errors import DiedError, LostError, UnavailableError
from raypool.runtime.streams import StreamClient
from tests.runtime.streamer import Inbox, Listener, Streamer
from tests.support.servers import free_port


@pytest.fixture
def streamer(local_ray):
    return ray.remote(Streamer).remote()


@pytest.fixture
def pid(streamer):
    return ray.get(streamer.start.remote())


@pytest.fixture
async def client(streamer, pid):
    with closing(StreamClient(streamer.endpoint.remote, "engine")) as client:
        await client.connected()
        yield client


@pytest.fixture
async def opened(client):
    """Opens a stream of each name, until the test ends."""

    def open_streams(*names, length=9):
        inboxes = [Inbox() for _ in names]
        for name, inbox in zip(names, inboxes, strict=True):
            stack.enter_context(client.stream((name, length), inbox))
        return inboxes

    with ExitStack() as stack:
        yield open_streams


def misled(streamer, **changes):
    """A client of a living actor, which has been told a wrong endpoint."""

    async def endpoint(after_s):
        return replace(await streamer.endpoint.remote(after_s), **changes)

    return closing(StreamClient(endpoint, "engine"))


async def test_each_stream_gets_its_values_in_order_and_then_its_end(streamer, opened):
    inboxes = opened("a", "b", length=3)
    for _ in range(3):
        await streamer.step.remote("ab")
    for inbox in inboxes:
        assert await inbox.error() is None
        assert [await inbox.value() for _ in range(3)] == [0, 1, 2] and inbox.values.empty()


async def test_a_request_and_a_value_may_be_large(client):
    with client.stream(sent := os.urandom(20 << 20), inbox := Inbox()):
        assert await inbox.value() == sent


async def test_a_stream_that_is_left_or_fails_ends_alone(streamer, client, opened):
    kept, bad = opened("kept", "bad")
    with client.stream(("left", 9), Inbox()):
        await streamer.step.remote(["kept", "bad", "left"])
    await streamer.step.remote(["kept", "bad"])
    assert repr(await bad.error()) == repr(BadRequestError("it went wrong"))
    await streamer.step.remote(["kept"])
    assert [await kept.value() for _ in range(3)] == [0, 1, 2]


async def test_a_stream_that_is_left_at_once_does_not_stay_in_the_actor(streamer, client, opened):
    with client.stream(("left", 9), Inbox()):
        pass
    (kept,) = opened("kept")
    await streamer.step.remote(["kept"])
    assert await kept.value() == 0


async def test_the_connection_outlives_a_value_that_does_not_pickle(streamer, opened):
    (odd,) = opened("odd")
    await streamer.step.remote(["odd"])
    assert "pickle" in str(await odd.error())
    (later,) = opened("later")
    await streamer.step.remote(["later"])
    assert await later.value() == 0


@pytest.mark.parametrize("how", ["by Ray", "by itself"])
async def test_open_streams_may_have_caused_a_death_and_later_ones_cannot(
    streamer, pid, client, opened, how
):
    inboxes = opened("a", "b")
    await streamer.until.remote("ab")
    if how == "by Ray":
        ray.kill(streamer)
    else:
        os.kill(pid, signal.SIGKILL)
    for inbox in inboxes:
        error = await inbox.error()
        assert (type(error), error.blame) == (DiedError, "possible")
    for late in (client, StreamClient(streamer.endpoint.remote, "engine")):
        with pytest.raises(LostError):
            await late.connected()


async def test_ray_says_how_an_actor_on_another_node_has_died(streamer, pid):
    with misled(streamer, node="another") as client:
        await client.connected()
        with client.stream(("a", 9), inbox := Inbox()):
            await streamer.until.remote("a")
            ray.kill(streamer)
            error = await inbox.error()
    assert (type(error), error.blame) == (DiedError, "possible")


async def test_streams_end_on_rays_word_though_the_connection_stays_open(streamer, pid):
    """As when a node is cut off. Ray's word comes from a second actor, as both share a machine."""
    witness = ray.remote(Streamer).remote()
    await witness.start.remote()

    def endpoint(after_s):
        return (witness if after_s else streamer).endpoint.remote(after_s)

    with closing(StreamClient(endpoint, "engine")) as client:
        await client.connected()
        with client.stream(("a", 9), inbox := Inbox()):
            await streamer.until.remote("a")
            ray.kill(witness)
            assert isinstance(await inbox.error(), DiedError)


async def test_a_busy_caller_still_gets_what_was_sent_before_the_death(streamer, pid, opened):
    (inbox,) = opened("a", length=1)
    await streamer.until.remote("a")
    ray.get(streamer.step.remote("a"))  # from here on, this loop is blocked
    ray.get(streamer.until.remote([]))
    time.sleep(0.5)  # noqa: ASYNC251
    os.kill(pid, signal.SIGKILL)
    time.sleep(0.5)  # noqa: ASYNC251
    assert (await inbox.value(), await inbox.error()) == (0, None)


async def test_closing_a_client_fails_its_streams_and_ends_them_in_the_actor(
    streamer, client, opened
):
    (inbox,) = opened("a")
    await streamer.until.remote("a")
    client.close()
    assert str(await inbox.error()) == "the pool is closed"
    with pytest.raises(UnavailableError, match="closed"):
        await client.connected()
    await streamer.until.remote([])


async def test_the_streams_of_a_dead_caller_end_and_the_others_go_on(streamer, opened):
    listener, (kept,) = ray.remote(Listener).remote(), opened("kept")
    listener.listen.remote(streamer, "left behind")
    await streamer.until.remote(["kept", "left behind"])
    ray.kill(listener)
    await streamer.step.remote(["kept"])
    assert await kept.value() == 0


async def test_the_streams_of_a_frozen_caller_end_and_it_is_told(streamer):
    await streamer.start.remote(frozen_s=2)
    listener = ray.remote(Listener).remote()
    frozen, ending = await listener.pid.remote(), listener.listen.remote(streamer, "a")
    await streamer.until.remote("a")
    os.kill(frozen, signal.SIGSTOP)
    try:
        await streamer.until.remote([])
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert isinstance(await asyncio.wait_for(ending, 30), LostError)


@pytest.mark.parametrize("wrong", ["key", "address"])
async def test_a_connection_that_fails_names_the_address(streamer, pid, wrong):
    changes = {"key": zmq.curve_keypair()[0], "address": f"tcp://127.0.0.1:{free_port()}"}
    with (
        misled(streamer, **{wrong: changes[wrong]}) as client,
        pytest.raises(UnavailableError, match="cannot connect to the engine at tcp://127"),
    ):
        await asyncio.wait_for(client.connected(), 30)


async def test_a_caller_without_the_key_starts_nothing(streamer, opened):
    endpoint = await streamer.endpoint.remote()
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as plain:
        plain.linger = 0
        monitor = plain.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        plain.connect(endpoint.address)
        await plain.send_multipart([b"0", pickle.dumps(("without a key", 9))])
        await asyncio.wait_for(monitor.recv_multipart(), 30)
        plain.disable_monitor()
        monitor.close()
    (inbox,) = opened("with it")
    await streamer.step.remote(["with it"])
    assert await inbox.value() == 0 and endpoint.key.decode() not in repr(endpoint)
