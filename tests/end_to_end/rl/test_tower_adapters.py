"""Adapters of the tower and of its connector, beside the base model and an adapter of neither."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count, permutations, product

import pytest
import ray

from raypool.supervisor import cluster
from tests.end_to_end.rl.conftest import FLAGS, counting, kill, post, rpc, training_pool
from tests.support.clips import frames, video, video_part
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, picture, user
from tests.support.servers import stock_vllm, wait_until
from tests.support.trained import CONNECTOR_LAYER, LAYER, TOWER_LAYER, write_adapter
from tests.support.wire import GENERATE, RENDER, as_chat, refusal, with_features

pytestmark = [pytest.mark.slow, pytest.mark.extended]

LAYERS = {
    "tower": [TOWER_LAYER],
    "connector": [CONNECTOR_LAYER],
    "whole": [TOWER_LAYER, CONNECTOR_LAYER, LAYER],
    "language": [LAYER],
}
_seeds = count(100)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    layers = enumerate(LAYERS.items())
    return {name: write_adapter(parent / name, seed, each) for seed, (name, each) in layers}


@pytest.fixture(scope="module")
def flags(folders):
    """vLLM takes the tower's flag to mean `--enable-lora` too."""
    flags = ["--enable-tower-connector-lora", "--max-loras=2", "--enable-scale-out"]
    return [*flags, "--lora-modules", *map("=".join, folders.items())]


@pytest.fixture(scope="module")
def twin(qwen, flags, tmp_path_factory):
    flags = [*FLAGS, "--enable-lora", *flags]
    with stock_vllm(qwen, tmp_path_factory.mktemp("stock"), flags=flags) as server:
        yield server


@pytest.fixture(scope="module")
def server(qwen, flags, twin, tmp_path_factory):
    """Its steps are shorter than an image's span."""
    folder, flags = tmp_path_factory.mktemp("pool"), [*flags, "--max-num-batched-tokens=24"]
    with training_pool(
        qwen, folder, *flags, "--max-num-seqs=8", encode_on="auto", replicas=1
    ) as server:
        yield server


@pytest.fixture(params=["encoders", "engines"])
def side(request, server):
    """Sets `router.encode_on` in the running router."""

    def encode_on(side):
        router = ray.get(cluster.find("default").snapshot.remote()).roster.router
        ray.get(router.__ray_call__.remote(lambda it: setattr(it._router._sides, "_side", side)))

    encode_on(request.param)
    yield request.param
    encode_on("auto")


def new_question():
    """It is long enough for the prefix cache to cover its image."""
    return [user(picture(next(_seeds), (192, 160)), "Look closely. " * 12)]


def answer(server, messages, model, engine=0):
    path = f"/engines/{engine}/v1/chat/completions"
    return server.call(path, messages=messages, model=model, **GREEDY)


def check(server, twin, messages, model, engine=0):
    expected = twin.remembered(messages, model=model, **GREEDY)
    assert_same(answer(server, messages, model, engine), expected)


def test_each_adapter_equals_stock_and_no_other_adapter(server, twin):
    messages = new_question()
    for model, other in product(["tiny", *LAYERS], repeat=2):
        compare = assert_same if model == other else assert_same_check_fails
        compare(answer(server, messages, model), twin.remembered(messages, model=other, **GREEDY))


def test_in_any_order_an_image_is_decoded_once_and_only_the_base_tower_fills_the_cache(
    server, twin, side
):
    for order in permutations(["tiny", "tower", "language"]):
        messages = new_question()
        with counting(server, encoded=1, decoded=1):
            for engine, model in product((0, 1), order):
                check(server, twin, messages, model, engine)


def test_an_adapter_of_the_tower_gives_the_encoders_no_work(server, twin, side):
    with counting(server, encoded=0, decoded=1):
        check(server, twin, new_question(), "whole")


def test_requests_that_share_steps_keep_their_own_embeddings(server, twin, side):
    asked = [*product([new_question() for _ in range(3)], ["tiny", *LAYERS])]
    with ThreadPoolExecutor(len(asked)) as threads:
        [*threads.map(lambda each: check(server, twin, *each), asked)]


def test_other_shapes_of_prompt(server, twin):
    a, b, clip = picture(1, (96, 64)), picture(2, (64, 128)), video_part(video(frames(range(4))))
    for contents in (["No image."], [a, "and", b, a], [clip, b, "What happens?"]):
        check(server, twin, [user(*contents)], "whole")


def test_after_a_reload_in_place_no_embeddings_of_the_old_adapter_are_used(server, twin, folders):
    messages = new_question()
    with counting(server, encoded=1, decoded=1):
        for name in ("tower", "connector", "language", "whole", "tower"):
            body = {"lora_name": "policy", "lora_path": folders[name], "load_inplace": True}
            post(server, "/v1/load_lora_adapter", **body)
            expected = twin.remembered(messages, model=name, **GREEDY)
            for engine in (0, 1):
                assert_same(answer(server, messages, "policy", engine), expected)


def test_tensors_and_keys_serve_an_adapter_while_the_pool_has_the_pixels(server, twin):
    messages = new_question()
    expected = twin.chat(messages, model="tower", **GREEDY)
    ours, theirs = (
        s.call(RENDER, messages=messages, model="tower", **GREEDY) for s in (server, twin)
    )
    bare = with_features(ours, kwargs_data=None)

    def generated(request):
        return as_chat(server.call(GENERATE, **request), request["token_ids"])

    check(server, twin, messages, "tiny")
    assert_same(generated(bare), expected)
    server.call("/v1/pool/reset_cache")
    assert "its key is not in the cache" in refusal(server.http.post(GENERATE, json=bare))
    for request in (theirs, ours, bare):
        assert_same(generated(request), expected)


def test_pixels_that_have_left_the_cache_are_made_again(server, twin):
    check(server, twin, messages := new_question(), "tower")
    server.call("/v1/pool/reset_cache")
    with counting(server, encoded=0, decoded=1):
        check(server, twin, messages, "tower")


def test_an_adapter_follows_an_update_of_the_tower(server, twin):
    messages, weight = new_question(), "visual.merger.linear_fc2.base_layer.weight"
    before = {model: answer(server, messages, model) for model in ("tiny", "tower")}
    rpc(server, "scale", weight, 2)
    try:
        for model, old in before.items():
            assert_same_check_fails(answer(server, messages, model), old)
    finally:
        rpc(server, "scale", weight, 0.5)
    for model in before:
        check(server, twin, messages, model)


def test_a_new_engine_knows_which_adapters_change_the_tower(server, twin):
    kill(server, "engines", 1)()
    wait_until(lambda: server.stats()["engines"][1]["state"] == "ready", 30)
    messages = new_question()
    for model in ("tiny", "tower", "language"):
        check(server, twin, messages, model, engine=1)
