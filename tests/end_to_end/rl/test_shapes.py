"""Updates in a pool of another shape: two engines of two ranks each, and encoders that scale."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.end_to_end.rl.conftest import (
    IMAGES,
    assert_serves,
    counting,
    fields_of,
    reload,
    rpc,
    together,
    training_pool,
)
from tests.support.prompts import picture
from tests.support.servers import free_port, wait_until
from tests.support.trained import weights_of
from tests.support.trainer import Group

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.fixture(scope="module")
def server(versions, stock, tmp_path_factory):
    flags = ["--tensor-parallel-size=2", "--enable-lora"]
    flags += ['--weight-transfer-config={"backend": "tcp"}']
    eager_to_grow = {"target_wait_s": 1e-4, "up_after_s": 0}
    encoder = {"replicas": 1, "max_replicas": 2, "scaling": eager_to_grow}
    folder = tmp_path_factory.mktemp("shapes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKS_ON_CPU", "1")
        with training_pool(versions["base"], folder, *flags, **encoder) as server:
            yield server


def test_an_encoder_that_is_added_after_an_update_has_the_new_tower(server, pool, versions, stock):
    def encoders():
        return server.stats()["encoders"]

    def encode(images):
        with ThreadPoolExecutor(len(images)) as threads:
            found = threads.map(partial(pool.encode, return_rows=True), images)
            return [each.rows for (each,) in found]

    def again():
        pool.reset_cache()
        for rows, expected in zip(encode(images), by_the_first, strict=True):
            assert rows.allclose(expected, atol=1e-4)
        return encoders()

    images = [picture(seed, (192, 160)) for seed in range(100, 116)]
    reload(server, versions["both"])
    assert len(encoders()) == 1
    by_the_first = encode(images)

    wait_until(lambda: any(each.get("eager_runs") for each in again()[1:]), 200, "a second encoder")
    assert_serves(server, stock("both"))


@pytest.mark.parametrize("offsets", [{None: 1}, {0: 1, 1: 3}], ids=["the pool", "each engine"])
def test_each_rank_joins_once_and_the_encoders_get_the_whole_tower(
    server, pool, versions, stock, offsets
):
    def each(method, *args):
        return [partial(getattr(target, method), *args) for target in targets]

    reload(server, versions["base"])
    assert_serves(server, stock("base"))
    targets = [pool if index is None else pool.engine(index) for index in offsets]
    assert sum(target.get_world_size() for target in targets) == 4
    info = {"master_address": "127.0.0.1", "master_port": (port := free_port()), "world_size": 5}
    joins = (
        partial(target.init_weight_transfer_engine, info | {"rank_offset": offset})
        for target, offset in zip(targets, offsets.values(), strict=True)
    )
    group, *_ = together(partial(Group.join, port, 0, 5), *joins)

    for version, encoded in (("both", len(IMAGES)), ("both", 0), ("base", len(IMAGES))):
        weights = weights_of(versions[version])
        with counting(server, encoded):
            together(*each("start_weight_update"))
            sending = partial(group.send, weights.values())
            together(sending, *each("update_weights", fields_of(weights)))
            together(*each("finish_weight_update"))
            assert_serves(server, stock(version))


def test_an_error_on_the_ranks_leaves_no_answer_behind_for_the_next_call(server, versions, stock):
    assert "no attribute" in rpc(server, "scale", "nothing", 2, status=500)["error"]["message"]
    assert len({rank["pid"] for rank in rpc(server, "where")["results"]}) == 4
    reload(server, versions["both"])
    assert_serves(server, stock("both"))


def test_an_adapter_reaches_every_rank(server, pool, versions, adapters, stock):
    reload(server, versions["base"])
    pool.load_lora_adapter("red", adapters["red"])
    assert_serves(server, stock("red"), model="red")
