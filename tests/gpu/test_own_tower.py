"""An engine's own tower on vLLM's CUDA runner, whose embeddings leave on a side stream."""

import pytest

from tests.gpu.conftest import pool_on, stock_on, tiny
from tests.support.clips import assert_video_parity
from tests.support.prompts import GREEDY, assert_parity, assert_same, picture, user
from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_equals_stock_and_so_do_its_embeddings_from_the_cache(new_machine, model, ranks):
    flag, machine = f"--tensor-parallel-size={ranks}", new_machine(gpus=ranks)
    config, env = {"model": model, "engine": {"updatable": False}}, {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        stock_on(new_machine(gpus=ranks), model, flag) as stock,
        pool_on(
            machine, config, flag, "--skip-mm-profiling", env=env, encode_on="engines"
        ) as server,
    ):
        assert_parity(server.chat, stock)
        if ranks == 1:
            assert_video_parity(server.chat, stock)
        wait_until(lambda: server.stats()["router"]["left_to_engines"] == 0, 30)
        before = server.stats()
        (encoder,), (engine,) = before["encoders"], before["engines"]
        assert encoder["graph_runs"] + encoder["eager_runs"] == engine["images_copied"] == 0

        server.http.post("/reset_encoder_cache")
        again = [user("Again:", picture(1, (416, 160)))]
        assert_same(server.chat(again, **GREEDY), stock.chat(again, **GREEDY))
        after = server.stats()
        assert after["images_encoded"] == before["images_encoded"]
        assert after["engines"][0]["images_copied"] == 1


@pytest.mark.parametrize("side", ["engines", "encoders"])
def test_a_tiled_image_equals_stock_on_either_side(new_machine, tmp_path, side):
    model = tiny("internvl", tmp_path)
    with (
        stock_on(new_machine(), model) as stock,
        pool_on(new_machine(), {"model": model}, encode_on=side) as server,
    ):
        assert_parity(server.chat, stock)
        stats = server.stats()
    in_engines = stats["images_encoded"] if side == "engines" else 0
    assert stats["images_encoded"] and stats["router"]["images_encoded_in_engines"] == in_engines
