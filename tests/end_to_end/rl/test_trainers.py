"""The calls that TRL and SkyRL make, and LoRA adapters, which those trainers send too."""

import json
import shutil
import subprocess
from io import BytesIO

import pyarrow.parquet as pq
import pytest
import ray
from PIL import Image

from raypool import RaypoolError
from tests.end_to_end.rl.conftest import (
    IMAGES,
    QUESTIONS,
    ask,
    assert_serves,
    counting,
    fields_of,
    post,
    reload,
    rpc,
    together,
    training_pool,
)
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, outcome
from tests.support.servers import BIN, free_port
from tests.support.trained import weights_of, write_adapter
from tests.support.trainer import Group

pytestmark = [pytest.mark.slow, pytest.mark.extended]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
TOWER_LAYER = "base_model.model.model.visual.blocks.0.attn.proj"


@pytest.fixture(scope="module")
def to_resolve(tmp_path_factory):
    """Where vLLM's resolver looks for an adapter that nobody has loaded."""
    return tmp_path_factory.mktemp("to_resolve")


@pytest.fixture(scope="module")
def server(versions, adapters, to_resolve, tmp_path_factory):
    flags = ['--weight-transfer-config={"backend": "tcp"}', "--enable-lora", "--max-loras=2"]
    flags += ["--lora-modules", f"red={adapters['red']}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_LORA_RESOLVER_CACHE_DIR", str(to_resolve))
        with training_pool(versions["base"], tmp_path_factory.mktemp("trainers"), *flags) as server:
            yield server


@pytest.fixture(autouse=True)
def on_the_base(server, versions, stock):
    for name in {*server.stats()["adapters"]} - {"red"}:
        post(server, UNLOAD, lora_name=name)
    post(server, "/wake_up")
    reload(server, versions["base"])
    assert_serves(server, stock("base"), engines=[None])


def job(command, *words):
    address = ["--attach", "default", "--address", ray.get_runtime_context().gcs_address]
    words = [BIN / "raypool", command, *address, *words]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def test_trls_own_clients_train_the_whole_pool_as_one_server(server, versions, stock):
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient

    PartialState(cpu=True)  # its logger needs one
    client, sampler = AsyncVLLMClient(server.url, timeout=120), VLLMClient(server.url)
    client.wait_for_server_ready()
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 512)
    assert client.get_server_info()["weight_transfer_config"] == {"backend": "tcp"}
    size, port = client.get_world_size() + 1, free_port()
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "packed": True}
    group, _ = together(
        lambda: Group.join(port, 0, size),
        lambda: client.init_weight_transfer_engine(info | {"world_size": size}),
    )
    features = sampler.image_features([[Image.open(BytesIO(IMAGES[0]))]])

    def send(weights):
        client.pause()
        client.start_weight_update()
        together(
            lambda: group.send(weights.values()), lambda: client.update_weights(fields_of(weights))
        )
        client.finish_weight_update()
        client.resume()

    # The first of these fails after a part of a fused layer, and is then sent again.
    weights = weights_of(versions["both"])
    part = {name: weight for name, weight in weights.items() if "q_proj" in name}
    with pytest.raises(Exception, match="no_such_layer"):
        send(part | {"model.language_model.no_such_layer.weight": weights[max(weights)]})
    assert server.stats()["weights"]["state"] == "failed"

    for version, encoded in (("both", len(IMAGES)), ("both", 0), ("base", len(IMAGES))):
        with counting(server, encoded):
            send(weights_of(versions[version]))
            sampler.reset_prefix_cache()
            assert_serves(server, stock(version))
            prompt, tokens, _ = outcome(stock(version)[0])
            greedy = {"temperature": 0, "max_tokens": 8, "generation_kwargs": {"ignore_eos": True}}
            assert sampler.generate([prompt], features, **greedy)["completion_ids"] == [tokens]


def test_skyrls_calls_to_each_engine_as_a_server_of_its_own(server, versions, stock):
    urls = [f"/engines/{index}" for index in (0, 1)]

    def each(path, *beside, **body):
        return together(
            *(lambda url=url: post(server, url + path, **body) for url in urls), *beside
        )

    assert [server.http.get(f"{url}/get_world_size").json()["world_size"] for url in urls] == [1, 1]
    info = {"master_address": "127.0.0.1", "master_port": (port := free_port()), "world_size": 3}
    group, *_ = together(
        lambda: Group.join(port, 0, 3),
        *(
            lambda url=url, offset=offset: post(
                server,
                f"{url}/init_weight_transfer_engine",
                init_info=info | {"rank_offset": offset},
            )
            for offset, url in enumerate(urls, 1)
        ),
    )
    for version, encoded in (("both", len(IMAGES)), ("both", 0)):
        weights = weights_of(versions[version])
        with counting(server, encoded):
            each("/pause?mode=abort&clear_cache=false")
            each("/sleep?level=2&mode=keep")
            assert all(server.http.get(f"{u}/is_sleeping").json()["is_sleeping"] for u in urls)
            each("/wake_up?tags=weights")
            each("/collective_rpc", method="where")
            each("/start_weight_update")
            sending = lambda weights=weights: group.send(weights.values())  # noqa: E731
            each("/update_weights", sending, update_info=fields_of(weights))
            each("/finish_weight_update", weight_version=f"{version} {encoded}")
            resets = each("/reset_prefix_cache?reset_running_requests=true")
            assert [reset.json() for reset in resets] == [{"success": True}] * 2
            each("/wake_up?tags=kv_cache")
            assert_serves(server, stock(version))
        assert server.http.get("/weight_info").json() == {"weight_version": f"{version} {encoded}"}


def test_adapters_equal_stocks_and_share_one_cache_of_rows(server, pool, adapters, stock):
    assert_same_check_fails(stock("red")[0], stock("base")[0])
    assert_same_check_fails(stock("red")[0], stock("blue")[0])

    pool.load_lora_adapter("blue", adapters["blue"])  # which no listener has heard of

    with counting(server, encoded=0):
        for name in adapters:
            assert_serves(server, stock(name), model=name)
        assert_serves(server, stock("base"), model="tiny")
    assert [m["id"] for m in server.http.get("/v1/models").json()["data"]] == [
        "tiny",
        "red",
        "blue",
    ]
    assert_same(pool.chat(QUESTIONS[0], model="blue", **GREEDY), stock("blue")[0])
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    rendered = server.call("/v1/chat/completions/render", model="blue", messages=QUESTIONS[0])
    answer = server.call("/inference/v1/generate", **rendered | {"sampling_params": greedy})
    assert answer["choices"][0]["token_ids"] == outcome(stock("blue")[0])[1]
    prompt, tokens, _ = outcome(stock("blue")[-1])
    generated = pool.generate([{"type": "encoded_text", "tokens": prompt}], model="blue", **greedy)
    assert generated.samples[0].token_ids == tokens

    pool.unload_lora_adapter("blue")

    assert ask(server, model="blue").status_code == 404
    with pytest.raises(RaypoolError, match="does not exist"):
        pool.generate([{"type": "encoded_text", "tokens": prompt}], model="blue")


def test_an_adapter_that_a_resolver_finds_is_loaded_on_every_engine(
    server, versions, adapters, to_resolve, stock
):
    assert ask(server, model="found").status_code == 404
    file = shutil.copytree(adapters["blue"], to_resolve / "found") / "adapter_config.json"
    config = json.loads(file.read_text()) | {"base_model_name_or_path": versions["base"]}
    file.write_text(json.dumps(config))
    assert_serves(server, stock("blue"), model="found")


def test_adapters_that_two_front_ends_load_at_once_do_not_collide(server, pool, adapters, stock):
    together(
        lambda: pool.load_lora_adapter("first", adapters["red"]),
        lambda: post(server, LOAD, lora_name="second", lora_path=adapters["blue"]),
    )
    assert_serves(server, stock("red"), model="first")
    assert_serves(server, stock("blue"), model="second")


def test_an_adapter_reloaded_under_its_name_never_answers_from_its_old_cache(
    server, adapters, stock, tmp_path
):
    own = {"lora_name": "policy", "lora_path": str(tmp_path)}
    for step, name in enumerate(("red", "blue", "red", "blue")):
        shutil.copytree(adapters[name], tmp_path, dirs_exist_ok=True)
        if step == 3:
            for engine in (0, 1):  # as a trainer does that tells each server
                post(server, f"/engines/{engine}{UNLOAD}", lora_name="policy")
            for engine in (0, 1):
                post(server, f"/engines/{engine}{LOAD}", **own)
        else:
            post(server, LOAD, **own, load_inplace=step > 0)
        assert_serves(server, stock(name), model="policy")


def test_a_bad_adapter_is_refused_by_its_cause_and_the_old_one_stays(server, stock, tmp_path):
    def load(path, status, name="red", **fields):
        return post(server, LOAD, status, lora_name=name, lora_path=str(path), **fields).text

    on_the_tower = write_adapter(tmp_path / "tower", 0, [TOWER_LAYER])
    assert "it changes visual.blocks.0.attn.proj" in load(on_the_tower, 400, load_inplace=True)
    assert "rank" in load(write_adapter(tmp_path / "wide", 0, rank=64), 400, load_inplace=True)
    astray = write_adapter(
        tmp_path / "astray", 0, [TOWER_LAYER.replace(".model.v", "._orig_mod.v")]
    )
    assert "blocks.0.attn.proj, which vLLM would ignore" in load(astray, 400, load_inplace=True)
    assert "No adapter found" in load(tmp_path / "nothing", 404, load_inplace=True)
    assert "load_inplace" in load(on_the_tower, 400)
    assert "base model" in load(on_the_tower, 400, name="tiny")
    assert "cannot be found" in post(server, UNLOAD, 404, lora_name="green").text
    assert_serves(server, stock("red"), model="red")

    load(write_adapter(tmp_path / "untrained", 0, zero=[TOWER_LAYER]), 200, name="harmless")
    assert_serves(server, stock("red"), model="harmless")


def test_each_row_of_a_job_may_name_an_adapter(server, stock, tmp_path):
    bodies = {
        name: {"model": name, "messages": QUESTIONS[0], **GREEDY} for name in ("red", "tiny", "rde")
    }
    lines = (json.dumps({"custom_id": name, "body": body}) for name, body in bodies.items())
    (tmp_path / "in.jsonl").write_text("\n".join(lines))

    done = job("batch", "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out")

    assert done.returncode == 0, done.stderr
    rows = {row["id"]: row for row in pq.read_table(tmp_path / "out").to_pylist()}
    assert_same(json.loads(rows["red"]["response"]), stock("red")[0])
    assert_same(json.loads(rows["tiny"]["response"]), stock("base")[0])
    assert "`rde` does not exist" in rows["rde"]["error"]


def test_rows_of_a_trained_tower_are_not_stored_under_the_first_ones_keys(server, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "1.png").write_bytes(IMAGES[0])
    rpc(server, "scale", "visual.merger.linear_fc2.weight", 2)

    done = job("embed", "--input", tmp_path / "in", "--output", tmp_path / "out")

    assert done.returncode == 1 and "a trainer has changed this pool's tower" in done.stderr
    assert not [*tmp_path.glob("out/*")]
