"""Adapters of the tower and of its connector, which only vLLM's CUDA runner applies."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import pytest

from tests.end_to_end.rl.conftest import counting, kill, post, reload
from tests.gpu.conftest import pool_on, stock_on
from tests.support.clips import frames, video, video_part
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    data_uri,
    picture,
    user,
)
from tests.support.trained import (
    CONNECTOR_LAYER,
    LAYER,
    TOWER_LAYER,
    write_adapter,
    write_versions,
)
from tests.support.wire import GENERATE, RENDER, as_chat, refusal, with_features

pytestmark = [pytest.mark.slow, pytest.mark.extended]

LAYERS = {
    "tower": [TOWER_LAYER],
    "connector": [CONNECTOR_LAYER],
    "whole": [TOWER_LAYER, CONNECTOR_LAYER, LAYER],
    "language": [LAYER],
}
SHORT = GREEDY | {"max_tokens": 3}
SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
SEEDS = count(100)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    layers = enumerate(LAYERS.items())
    return {name: write_adapter(parent / name, seed, each) for seed, (name, each) in layers}


@pytest.fixture(scope="module")
def flags(folders):
    return [
        *("--enable-tower-connector-lora", "--max-loras=2", "--served-model-name=base"),
        *("--enable-scale-out", "--skip-mm-profiling", "--enforce-eager"),
        *("--lora-modules", *map("=".join, folders.items())),
    ]


@pytest.fixture(scope="module")
def stock(new_machine, model, flags):
    with stock_on(new_machine(), model, "--enable-lora", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def server(new_machine, model, flags, stock):
    """One tower encodes for the base model and for every adapter, unless an item is cached."""
    config = {"model": model, "encoder": {"graphs": "off"}}
    with pool_on(new_machine(), config, *flags, env=SWITCHES, encode_on="engines") as server:
        yield server


def new_image():
    return picture(next(SEEDS), (128, 96))


def about(image):
    """The prompt is long enough for the prefix cache to cover the image."""
    return [user(image, "Look closely at this.")]


def expected(stock, messages, name):
    return stock.remembered(messages, model=name, **SHORT)


def check(server, stock, messages, name):
    assert_same(server.chat(messages, model=name, **SHORT), expected(stock, messages, name))


def test_each_adapter_equals_stock_and_no_other_adapter(server, stock):
    messages, names = about(new_image()), ["base", *LAYERS]
    answers = {name: server.chat(messages, model=name, **SHORT) for name in names}
    for name, other in product(names, repeat=2):
        compare = assert_same if name == other else assert_same_check_fails
        compare(answers[name], expected(stock, messages, other))


@pytest.mark.parametrize("order", ["base tower language", "tower language base"])
def test_an_image_is_decoded_once_and_the_base_towers_embeddings_are_shared(server, stock, order):
    image = new_image()
    with counting(server, encoded=1, decoded=1):
        for name in order.split():
            check(server, stock, about(image), name)
        # Neither of the engine's caches covers this, so the embeddings are those that it gave away.
        post(server, "/reset_encoder_cache")
        check(server, stock, [user("Again:", image)], "base")


def test_an_encoders_embeddings_serve_only_an_adapter_that_leaves_the_tower_alone(server, stock):
    image = new_image()
    with counting(server, encoded=1, decoded=1):
        server.call("/v1/encode", images=[data_uri(image)])
        for name, copies in (("tower", 0), ("language", 1), ("connector", 0)):
            before = server.stats()["engines"][0]["images_copied"]
            check(server, stock, about(image), name)
            assert server.stats()["engines"][0]["images_copied"] - before == copies


def test_requests_that_share_steps_keep_their_own_embeddings(server, stock):
    asked = [*product([about(new_image()) for _ in range(2)], ["base", "tower", "language"])]
    with ThreadPoolExecutor(len(asked)) as threads:
        [*threads.map(lambda each: check(server, stock, *each), asked)]


def test_text_a_repeated_image_a_video_and_a_prompt_of_several_steps(server, stock):
    a, b, clip = picture(1, (96, 64)), picture(2, (416, 320)), video_part(video(frames(range(4))))
    for contents in (["No image."], [a, "and", b, a], [clip, a, "What happens?"]):
        check(server, stock, [user(*contents)], "whole")


def test_after_a_reload_in_place_no_embeddings_of_the_old_adapter_are_used(server, stock, folders):
    messages = about(new_image())
    with counting(server, encoded=1, decoded=1):
        for name in ("tower", "connector", "language", "tower"):
            body = {"lora_name": "policy", "lora_path": folders[name], "load_inplace": True}
            post(server, "/v1/load_lora_adapter", **body)
            answer = server.chat(messages, model="policy", **SHORT)
            assert_same(answer, expected(stock, messages, name))


def test_a_key_serves_while_the_pool_has_the_pixels_and_tensors_always_do(server, stock):
    messages = about(new_image())
    ours, theirs = (
        s.call(RENDER, messages=messages, model="tower", **SHORT) for s in (server, stock)
    )
    bare = with_features(ours, kwargs_data=None)

    def check_generated(request):
        answer = as_chat(server.call(GENERATE, **request), request["token_ids"])
        assert_same(answer, expected(stock, messages, "tower"))

    check(server, stock, messages, "base")
    check_generated(bare)
    server.call("/v1/pool/reset_cache")
    assert "its key is not in the cache" in refusal(server.http.post(GENERATE, json=bare))
    for request in (theirs, ours, bare):
        check_generated(request)


def test_pixels_that_have_left_the_cache_are_made_again_and_no_encoder_works(server, stock):
    messages = about(new_image())
    for _ in range(2):
        with counting(server, encoded=0, decoded=1):
            check(server, stock, messages, "tower")
        server.call("/v1/pool/reset_cache")


def test_an_adapter_follows_an_update_of_the_tower(server, stock, model, tmp_path):
    messages, names = about(new_image()), ["base", "tower"]
    check(server, stock, messages, "tower")
    reload(server, write_versions(model, tmp_path)["tower"])
    try:
        for name in names:
            answer = server.chat(messages, model=name, **SHORT)
            assert_same_check_fails(answer, expected(stock, messages, name))
    finally:
        reload(server, model)
    for name in names:
        check(server, stock, messages, name)


def test_a_new_engine_knows_which_adapters_change_the_tower(server, stock):
    kill(server, "engines", 0)()
    messages = about(new_image())
    for name in ("base", "tower"):
        check(server, stock, messages, name)
