"""The distribution raypool-client, against the running pool."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from raypool_client import Client, PoolError

from tests.support.prompts import GREEDY, assert_same, outcome, picture, user
from tests.support.servers import BIN, KEY, ROOT, free_port
from tests.support.trained import write_versions

pytestmark = pytest.mark.slow

FILE = picture(181, (96, 64))
MESSAGES = [user({"type": "image_url", "image_url": {"url": FILE}}, "What is this?")]


@pytest.fixture
def client(server):
    return pickle.loads(pickle.dumps(Client(f"{server.url}/v1", KEY)))


async def test_it_answers_as_stock_even_once_the_pool_has_forgotten_the_image(client, stock_qwen):
    expected = stock_qwen.chat([user(FILE, "What is this?")], **GREEDY)
    assert_same(await client.chat_async(MESSAGES, **GREEDY), expected)
    first, again = (client.encode(FILE)[0] for _ in range(2))
    assert (again["key"], again["source"]) == (first["key"], "hit")
    prompt, greedy = (
        client.render(MESSAGES),
        {"temperature": 0, "max_tokens": 8, "ignore_eos": True},
    )
    for _ in range(2):
        answer = await client.generate_async(prompt["token_ids"], prompt["features"], **greedy)
        assert answer["choices"][0]["token_ids"] == outcome(expected)[1]
        client.reset_cache()


def test_the_trainers_calls(client):
    assert (client.get_world_size(), client.engine(1).get_world_size()) == (2, 1)
    for stop, start in ((client.pause, client.resume), (client.sleep, client.wake_up)):
        stop()
        try:
            assert client.is_paused()
        finally:
            start()
        assert not client.is_paused()
    version = client.get_weight_version()
    client.update_weight_version("step 7")
    assert client.stats()["weights"]["version"] == "step 7" and client.reset_prefix_cache()
    client.update_weight_version(version)


def test_errors_have_their_cause(client, server):
    for call, status, cause in (
        (lambda: client.encode(FILE[:-40]), 400, "cannot be decoded"),
        (lambda: client.load_lora_adapter("a", "b"), 404, "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        (Client(server.url, "wrong").stats, 401, ""),
        (Client(f"http://127.0.0.1:{free_port()}").stats, None, "no answer from"),
    ):
        with pytest.raises(PoolError) as raised:
            call()
        assert raised.value.status == status and cause in str(raised.value)


@pytest.mark.parametrize("pins", [[], pytest.param(["verl==0.9.1"], marks=pytest.mark.extended)])
def test_the_example_trains_from_an_environment_without_raypool(
    client, server, qwen, tmp_path, pins
):
    venv, uv = tmp_path / "venv", BIN / "uv"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, venv], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", venv, ROOT / "client", *pins], check=True)
    installed = {each.name for each in venv.glob("lib/*/site-packages/*")}
    assert not installed & ({"vllm", "raypool"} if pins else {"vllm", "raypool", "torch", "ray"})
    (image := tmp_path / "a.png").write_bytes(FILE)
    (folder := tmp_path / "versions").mkdir()
    command = [venv / "bin" / "python", "-I", ROOT / "examples" / "train_over_http.py", server.url]
    command += [image, write_versions(qwen, folder)["both"]]

    def tokens():
        answer = client.chat(MESSAGES, temperature=0, max_tokens=8, return_token_ids=True)
        return answer["choices"][0]["token_ids"]

    before = tokens()
    try:
        shown = subprocess.check_output(command, env=os.environ | {"RAYPOOL_API_KEY": KEY})
        after = tokens()
    finally:
        client.collective_rpc("reload_weights", kwargs={"weights_path": qwen})
        client.resume()
        shutil.rmtree(venv)
    assert json.loads(shown) == {"before": before, "after": after} and before != after
