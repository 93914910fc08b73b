"""Items that the engines encode with their own towers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import ray

from raypool.errors import StaleError
from raypool.media.rows import relative_error, to_tensor
from raypool.supervisor import cluster
from tests.support.clips import assert_video_parity
from tests.support.prompts import GREEDY, assert_parity, assert_same, picture, user
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_engines(server, encode_on):
    server.call("/v1/pool/reset_cache")
    encode_on("engines")
    yield
    wait_until(lambda: server.stats()["router"]["left_to_engines"] == 0, 30)


def image(seed):
    return picture(seed, (96, 64))


def ask(server, engine, *parts):
    return server.call(f"/engines/{engine}/v1/chat/completions", messages=[user(*parts)], **GREEDY)


@contextmanager
def counted(server):
    """Yields a dict that is then filled with how far the counters have grown."""

    def counters():
        stats = server.stats()
        return {
            "encoded": stats["images_encoded"],
            "in engines": sum(engine["images_encoded"] for engine in stats["engines"]),
            "twice": stats["router"]["images_encoded_twice"],
            "copied": sum(engine["images_copied"] for engine in stats["engines"]),
        }

    before, grown = counters(), {}
    yield grown
    grown |= {name: now - before[name] for name, now in counters().items()}


@contextmanager
def paused(server, engine):
    """Yields a function that sends a request, which then waits in that engine."""

    def send(*parts):
        before = server.stats()["engines"][engine]["running"]
        answer = threads.submit(ask, server, engine, *parts)
        wait_until(lambda: server.stats()["engines"][engine]["running"] > before, 30)
        return answer

    with ThreadPoolExecutor() as threads:
        server.call(f"/engines/{engine}/pause?mode=keep&clear_cache=false")
        try:
            yield send
        finally:
            server.call(f"/engines/{engine}/resume")


def test_images_and_videos_equal_stock(server, stock_qwen):
    ask(server, 0, "Warm up.")
    with counted(server) as grown:
        assert_parity(server.chat, stock_qwen)
        assert_video_parity(server.chat, stock_qwen)
    assert grown["in engines"] == grown["encoded"] > 3


def test_what_one_engine_has_encoded_serves_the_other_and_equals_an_encoders(
    server, stock_qwen, pool
):
    file = image(600)
    with counted(server) as grown:
        answers = [ask(server, engine, file, "What is this?") for engine in (0, 1)]
    assert grown == {"encoded": 1, "in engines": 1, "twice": 0, "copied": 1}
    for answer in answers:
        assert_same(answer, stock_qwen.chat([user(file, "What is this?")], **GREEDY))

    (engines,) = pool.encode([file], return_rows=True)
    server.call("/v1/pool/reset_cache")
    (encoders,) = pool.encode([file], return_rows=True)
    assert (engines.source, encoders.source) == ("hit", "miss")
    assert relative_error(engines.rows, encoders.rows) < 1e-4


@pytest.mark.parametrize("second_engine", [0, 1])
def test_two_requests_hold_the_same_two_new_images_in_opposite_order(
    server, stock_qwen, second_engine
):
    a, b = image(601), image(602)
    with counted(server) as grown, paused(server, 0) as send:
        first = send(a, b)
        # On the other engine, the second is answered though the first has yet to get its turn.
        second = ask(server, 1, b, a) if second_engine else send(b, a)
    assert_same(first.result(), stock_qwen.chat([user(a, b)], **GREEDY))
    assert_same(
        second if second_engine else second.result(), stock_qwen.chat([user(b, a)], **GREEDY)
    )
    assert (grown["encoded"], grown["in engines"]) == (2, 0 if second_engine else 2)


def test_a_crowd_with_one_new_image_has_it_encoded_once_or_counts_the_race(server, stock_qwen):
    file = image(603)
    with counted(server) as grown, ThreadPoolExecutor(8) as threads:
        answers = [*threads.map(lambda n: ask(server, n % 2, f"{n}:", file), range(8))]
    assert grown["encoded"] - grown["twice"] == 1 and grown["twice"] <= 1
    for n, answer in enumerate(answers):
        assert_same(answer, stock_qwen.chat([user(f"{n}:", file)], **GREEDY))


def test_an_image_that_the_pool_has_evicted_goes_to_an_engine_like_a_new_one(server, stock_qwen):
    file = image(608)
    ask(server, 0, file)
    server.call("/v1/pool/reset_cache")
    with counted(server) as grown:
        assert_same(ask(server, 0, file), stock_qwen.chat([user(file)], **GREEDY))
    assert grown == {"encoded": 1, "in engines": 1, "twice": 0, "copied": 0}


def test_an_aborted_request_leaves_no_claim(server):
    with counted(server) as grown, paused(server, 0) as send:
        answer = send(image(604))
        assert server.stats()["router"]["left_to_engines"] == 1
        server.call("/abort_requests")
        assert answer.result()["choices"][0]["finish_reason"] == "abort"
        wait_until(lambda: server.stats()["router"]["left_to_engines"] == 0, 30)
    assert grown["encoded"] == 0


def test_by_default_an_engine_encodes_while_no_encoder_can(server, stock_qwen, pool, encode_on):
    pool.encode([image(605)])  # so that an encoder has been measured
    encode_on("auto")
    router = ray.get(cluster.find("default").snapshot.remote()).roster.router

    def keep_encoders_away(actor):
        queue = actor._router._encoding
        queue.packer.workers, queue.set_workers = [], lambda _: None

    ray.get(router.__ray_call__.remote(keep_encoders_away))
    try:
        with counted(server) as grown:
            assert_same(ask(server, 0, image(606)), stock_qwen.chat([user(image(606))], **GREEDY))
    finally:
        ray.get(router.__ray_call__.remote(lambda a: delattr(a._router._encoding, "set_workers")))
    assert grown["in engines"] == 1


def test_an_item_that_is_too_large_for_an_encoder_gets_an_encoders_embeddings_from_an_engine(
    server, pool
):
    file = picture(607, (256, 160))
    (expected,) = pool.encode([file], return_rows=True)
    snapshot = ray.get(cluster.find("default").snapshot.remote())
    known = lambda actor: actor._router.store.pixels.peek(expected.key)  # noqa: E731
    item = ray.get(snapshot.roster.router.__ray_call__.remote(known))
    encode = snapshot.roster.engines[0].encode.options(num_returns=2)

    _, rows = ray.get(encode.remote("", [item.layout.cost], None, [0], item.pixels))
    assert relative_error(to_tensor(rows), expected.rows) < 1e-4

    report, rows = ray.get(encode.remote("", [1], None, [0], item.pixels))
    assert "expected 1 embedding tokens" in str(report.outcomes[0]) and rows is None
    with pytest.raises(StaleError):
        ray.get(encode.remote("another tower", [item.layout.cost], None, [0], item.pixels))
