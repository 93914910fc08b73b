"""`raypool serve` over HTTP: installed from a wheel, on tiled images, with a cramped engine.

The tests share one server and run in order. The last two break it and stop it.
"""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import openai
import pytest

from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    outcome,
    picture,
    user,
)
from tests.support.servers import BIN, ROOT, SMOLVLM, TILED, alive, installed_raypool, wait_until

pytestmark = pytest.mark.slow

WIDE = (480, 200)  # two tiles and a thumbnail, with separator tokens between them
TILES = [user(picture(1, WIDE), "What is this?")]
CHUNK = 96


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    subprocess.run([BIN / "uv", "build", "-q", "--wheel", "-o", folder, ROOT], check=True)
    args = {
        "max_model_len": 384,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 8,
        "block_size": 32,
        "num_gpu_blocks_override": 15,
        "kv_cache_memory_bytes": "256M",
        "enable_prefix_caching": False,
    }
    config = {"model": SMOLVLM, "processor": TILED, "engine": {"args": args}}
    with installed_raypool(next(folder.glob("*.whl")), config, folder) as server:
        wait_until(lambda: server.stats()["encoders"][0]["graphs"] != "compiling")
        yield server


@pytest.fixture(scope="module")
def stock(stock_smolvlm):
    return lambda messages, **params: stock_smolvlm.remembered(
        messages, **GREEDY | params, mm_processor_kwargs=TILED
    )


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_start_up_shows_the_placement_and_its_progress(server):
    wait_until(lambda: "Serving" in server.log, 60)
    steps = [
        "Placement:",
        "engine 0  ",
        "Loading weights in float32",
        "engine 0 is ready",
        "Serving",
    ]
    found = [server.log.index(step) for step in steps]
    assert found == sorted(found)


def test_a_tiled_image_prefilled_in_chunks_equals_stock(server, stock):
    answer = server.chat(TILES, **GREEDY)
    assert_same(answer, stock(TILES))
    prompt = outcome(answer)[0]
    image_token = max(prompt, key=prompt.count)
    rows = [index for index, token in enumerate(prompt) if token == image_token]
    assert len(rows) == 3 * 64 < rows[-1] - rows[0]  # the span is sparse
    assert rows[0] < CHUNK < rows[-1]
    assert server.stats()["encoders"][0]["graph_runs"] > 0


def test_a_swapped_tiled_image_fails_the_same_check(server, stock):
    swapped = [user(picture(2, WIDE), "What is this?")]
    assert_same_check_fails(server.chat(swapped, **GREEDY), stock(TILES))


def test_a_preempted_request_equals_stock(server, stock):
    # Each fits in 7 of the 14 free blocks, and then outgrows them.
    prompts = [[user(picture(seed, WIDE), "What is this?")] for seed in (1, 2)]
    params = GREEDY | {"max_tokens": 40}
    before = server.stats()["engines"][0]["preemptions"]

    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda prompt: server.chat(prompt, **params), prompts))

    assert server.stats()["engines"][0]["preemptions"] > before
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, stock(prompt, max_tokens=40))
    assert_same_check_fails(answers[1], stock(prompts[0], max_tokens=40))


def test_the_openai_client_lists_chats_and_streams(client, stock):
    assert [model.id for model in client.models.list()] == [SMOLVLM]
    request = {"model": SMOLVLM, "messages": TILES, "temperature": 0, "max_tokens": 8}
    request["extra_body"] = {"ignore_eos": True}
    expected = stock(TILES)

    whole = client.chat.completions.create(**request)
    assert whole.choices[0].message.content == expected["choices"][0]["message"]["content"]

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=usage)
    assert len(chunks) > 2
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert last.usage.total_tokens == expected["usage"]["total_tokens"]


VIDEO = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([b"<html>404</html>"], "image 1: not a known image format"),
        ([picture(1, WIDE), picture(3)[:-128]], "image 2: cannot be decoded"),
        ([b""], "image 1: the file is empty"),
        ([" word" * 400], "maximum context length is 384"),
        ([picture(1, WIDE), " word" * 300], "longer than the maximum model length of 384"),
        ([VIDEO], "video_url parts are not supported"),
        ([{"type": "text"}], "messages.0.content.0.text: Field required"),
    ],
    ids=["html", "truncated", "empty", "long text", "long with its image", "video", "no text"],
)
def test_bad_input_is_a_400_with_its_cause(client, contents, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=SMOLVLM, messages=[user(*contents)], stream=stream)
    answer = client.chat.completions.create(model=SMOLVLM, messages=[user("Hi")], max_tokens=1)
    assert answer.usage.completion_tokens == 1


def test_errors_keep_vllms_status_and_shape(server, stock_smolvlm):
    for params in ({"model": "other"}, {"temperature": -1}, {"logit_bias": {"999999": 1}}):
        ours, theirs = (s.post([user("Hi")], **params) for s in (server, stock_smolvlm))
        assert ours.status_code == theirs.status_code
        assert ours.json()["error"]["type"] == theirs.json()["error"]["type"]
    # Only the engine finds this one. A stream must still get the status, not an error event.
    assert server.post([user("Hi")], logit_bias={"999999": 1}, stream=True).status_code == 400
    for body in (b"{", b"[]", b"{}"):
        headers = {"content-type": "application/json"}
        response = server.http.post("/v1/chat/completions", content=body, headers=headers)
        assert response.status_code == response.json()["error"]["code"] == 400


def test_a_client_that_leaves_frees_the_engine(server, client):
    with client.chat.completions.create(
        model=SMOLVLM, messages=[user("Hi")], stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        for _ in range(2):
            next(stream)
        before = server.stats()["engines"][0]
    assert before["running"] == 1
    wait_until(lambda: server.stats()["engines"][0]["running"] == 0)
    assert server.stats()["engines"][0]["tokens"] - before["tokens"] < 150  # of about 370


def test_every_port_is_on_loopback(server):
    sockets = [c for p in server.descendants() for c in p.net_connections() if c.status == "LISTEN"]
    addresses = {c.laddr.ip.removeprefix("::ffff:") for c in sockets}
    assert addresses and all(ip_address(address).is_loopback for address in addresses)


def test_health_and_requests_tell_of_a_dead_encoder(server):
    stats = server.stats()
    assert stats["router"]["pid"] and stats["cache"]["bytes"] <= stats["cache"]["max_bytes"]
    os.kill(stats["encoders"][0]["pid"], signal.SIGKILL)

    wait_until(lambda: server.http.get("/health").status_code == 503, 60)
    assert server.stats()["encoders"][0]["state"] in ("dead", "unresponsive")
    assert server.post([user(picture(4, WIDE), "What is this?")]).status_code == 503
    assert server.post(TILES, max_tokens=1).status_code == 200  # the router owns the cached rows


def test_ctrl_c_leaves_no_process_behind(server):
    processes = server.descendants()
    assert server.stats()["engines"][0]["pid"] in [process.pid for process in processes]
    assert server.interrupt() == 0
    wait_until(lambda: not alive(processes), 30, "the processes to end")
