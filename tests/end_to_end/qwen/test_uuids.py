"""An image that comes as only a uuid."""

from uuid import uuid4

import pytest

from raypool import BadRequestError
from tests.end_to_end.qwen.conftest import OTHER_KEY
from tests.support.prompts import picture, user
from tests.support.routes import BATCH, CHAT, RESPONSES, ask, body_for, chat_part, gist, image, post
from tests.support.wire import RENDER, refusal

pytestmark = pytest.mark.slow

A, B = picture(101, (128, 96)), picture(102, (128, 96))
ASK = "What is this?"


@pytest.fixture
def uuid():
    return uuid4().hex


@pytest.mark.parametrize("route", [CHAT, BATCH, "/invocations", RESPONSES, "/tokenize"])
def test_a_uuid_stands_for_the_file_that_came_with_it(server, stock_qwen, uuid, route):
    assert "image 1: the pool has no file under its uuid; send the content" in refusal(
        post(server, route, image(uuid=uuid), ASK)
    )
    ask(server, route, image(A, uuid=uuid), "Look.")
    assert ask(server, route, image(uuid=uuid), ASK) == ask(stock_qwen, route, A, ASK)


def test_stock_takes_the_same_requests(server, stock_qwen, uuid):
    for each in (server, stock_qwen):
        ask(each, CHAT, image(A, uuid=uuid))
    ours, theirs = (ask(each, CHAT, image(uuid=uuid), B, ASK) for each in (server, stock_qwen))
    assert ours == theirs


async def test_it_works_through_another_front_end(server, connect, uuid):
    expected = ask(server, CHAT, image(A, uuid=uuid), ASK)
    other = await connect()
    assert gist(await other.post(CHAT, json=body_for(CHAT, image(uuid=uuid), ASK))) == expected


def test_the_pool_keeps_the_file_so_it_can_be_processed_anew(server, uuid):
    small = {"mm_processor_kwargs": {"size": {"shortest_edge": 1024, "longest_edge": 4096}}}
    file, before = picture(103, (160, 128)), server.stats()["cache"]["files_bytes"]
    ask(server, CHAT, image(file, uuid=uuid))
    assert server.stats()["cache"]["files_bytes"] >= before + len(file)
    assert ask(server, CHAT, image(uuid=uuid), **small) == ask(server, CHAT, file, **small)


def test_it_is_scoped_by_api_key_and_by_salt(server, uuid):
    others = {"headers": {"Authorization": f"Bearer {OTHER_KEY}"}}
    scopes = [{}, others, {"cache_salt": "mine"}]
    expected = ask(server, CHAT, image(A, uuid=uuid), ASK)
    for scope in scopes[1:]:
        assert "send the content" in refusal(post(server, CHAT, image(uuid=uuid), ASK, **scope))
        theirs = ask(server, CHAT, image(B, uuid=uuid), ASK, **scope)
        assert ask(server, CHAT, image(uuid=uuid), ASK, **scope) == theirs != expected
    assert ask(server, CHAT, image(uuid=uuid), ASK) == expected


def test_content_wins_and_then_the_uuid_alone_is_refused(server, uuid):
    for file in (A, B, A):
        assert ask(server, CHAT, image(file, uuid=uuid), ASK) == ask(server, CHAT, file, ASK)
    cause = refusal(post(server, CHAT, image(uuid=uuid), ASK))
    assert "two different files; send the content" in cause


def test_a_broken_upload_does_not_spoil_the_uuid(server, uuid):
    refusal(post(server, CHAT, image(A[:-40], uuid=uuid)))
    assert ask(server, CHAT, image(A, uuid=uuid), ASK) == ask(server, CHAT, image(uuid=uuid), ASK)


def test_a_uuid_is_never_a_key(server):
    (key,) = post(server, RENDER, A).json()["features"]["mm_hashes"]["image"]
    expected = ask(server, CHAT, A, ASK)
    assert "send the content" in refusal(post(server, CHAT, image(uuid=key), ASK))
    assert ask(server, CHAT, image(B, uuid=key), ASK) != expected == ask(server, CHAT, A, ASK)


def test_without_an_api_key_a_short_uuid_needs_a_salt(pool, uuid):
    def prompt_tokens(file, name, **params):
        messages = [user(chat_part(image(file, uuid=name)))]
        return pool.chat(messages, max_tokens=1, **params).usage.prompt_tokens

    expected = prompt_tokens(A, "shot-1")
    with pytest.raises(BadRequestError, match="cannot stand alone; send the content"):
        prompt_tokens(None, "shot-1")
    for name, params in (("shot-1", {"cache_salt": uuid}), (uuid, {})):
        assert prompt_tokens(A, name, **params) == prompt_tokens(None, name, **params) == expected
