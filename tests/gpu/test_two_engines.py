"""Two GPUs, each with an engine and an encoder."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import zmq

from tests.end_to_end.rl.conftest import kill
from tests.gpu.conftest import pool_on, stock_on
from tests.simulated_gpu.machine import CONTEXT_MIB
from tests.support.prompts import GREEDY, assert_parity, assert_same, data_uri, picture, user
from tests.support.servers import free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SHARE = 0.5
PROMPT = [user(picture(1, (96, 64)), "Tell a story.")]


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine(gpus=2)


@pytest.fixture(scope="module")
def stock(new_machine, model):
    with stock_on(new_machine(), model) as server:
        yield server


@pytest.fixture(scope="module")
def events_port():
    def with_the_next_free():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", (port := free_port()) + 1)) and port

    return wait_until(with_the_next_free)


@pytest.fixture(scope="module")
def subscribers(events_port):
    """Given a host, vLLM's publishers connect, so they listen on no other address."""
    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as first,
        context.socket(zmq.SUB) as second,
    ):
        for index, subscriber in enumerate((first, second)):
            subscriber.subscribe(b"")
            subscriber.bind(f"tcp://127.0.0.1:{events_port + index}")
        yield first, second


@pytest.fixture(scope="module")
def server(machine, model, stock, events_port, subscribers):
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{events_port}"}
    args = {"kv_events_config": events, "gpu_memory_utilization": SHARE}
    config = {"model": model, "engine": {"updatable": False, "args": args}}
    with pool_on(machine, config, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        yield server


def on_engine(server, index, messages, **params):
    return server.call(f"/engines/{index}/v1/chat/completions", messages=messages, **params)


def samples(server, index, how_many, **params):
    params = GREEDY | {"temperature": 1} | params
    answers = (on_engine(server, index, PROMPT, **params) for _ in range(how_many))
    return [tuple(answer["choices"][0]["token_ids"]) for answer in answers]


@pytest.fixture(scope="module", autouse=True)
def drawn(server):
    """Before any other request, which would move one engine's generator on and not the other's."""
    return samples(server, 0, 12) + samples(server, 1, 12)


def test_each_gpu_has_an_engine_and_an_encoder_and_both_equal_stock(server, stock):
    stats = server.stats()
    engines, encoders = ([each["gpus"] for each in stats[role]] for role in ("engines", "encoders"))
    assert engines == encoders and sorted(engines) == [["0"], ["1"]]
    assert_parity(server.chat, stock)
    for index in (0, 1):
        assert_same(on_engine(server, index, PROMPT, **GREEDY), stock.chat(PROMPT, **GREEDY))


def test_engines_and_their_replacements_draw_different_samples(server, stock, drawn):
    assert len(set(drawn)) == 24

    kill(server, "engines", 0)()
    assert not set(drawn) & set(samples(server, 0, 4))

    seeded = stock.chat(PROMPT, **GREEDY | {"temperature": 1, "seed": 7})["choices"][0]["token_ids"]
    assert samples(server, 0, 2, seed=7) + samples(server, 1, 1, seed=7) == [tuple(seeded)] * 3


def test_each_engine_publishes_its_kv_events_on_its_own_port(server, subscribers):
    numbers = count()

    def is_heard(index):
        """It may take a second try, as a subscription reaches the publisher only after a poll."""
        on_engine(server, index, [user(f"{next(numbers)} is new. " * 5)], max_tokens=1)
        return subscribers[index].poll(1000)

    for index in (0, 1):
        wait_until(partial(is_heard, index), 60, f"the events of engine {index}")


def test_an_encoder_counts_towards_the_share_of_its_gpu(server, machine):
    stats = server.stats()
    for pair in zip(stats["engines"], stats["encoders"], strict=True):
        engine_mib, encoder_mib = (machine.used_mib(each["pid"]) for each in pair)
        assert encoder_mib > CONTEXT_MIB
        # As in stock, the share leaves out the engine's own context.
        assert 0.7 < (engine_mib - CONTEXT_MIB + encoder_mib) / (SHARE * machine.memory_mib) <= 1


def test_a_lone_image_goes_to_the_encoder_whose_engine_is_least_busy(server):
    def batches_after(seeds):
        before = [each["graph_runs"] + each["eager_runs"] for each in server.stats()["encoders"]]
        for seed in seeds:
            server.call("/v1/encode", images=[data_uri(picture(seed, (96, 64)))])
        after = [each["graph_runs"] + each["eager_runs"] for each in server.stats()["encoders"]]
        return [now - then for now, then in zip(after, before, strict=True)]

    assert batches_after(range(100, 106)) == [3, 3]

    with ThreadPoolExecutor(1) as thread:
        server.call("/engines/0/pause?mode=keep")  # so that its request stays
        waiting = thread.submit(on_engine, server, 0, [user("Hi")], max_tokens=1)
        try:
            wait_until(lambda: server.stats()["engines"][0]["running"], 60)
            assert batches_after(range(106, 112)) == [0, 6]
        finally:
            server.call("/engines/0/resume")
    waiting.result()
