"""The light client and the Ray Data stage, on the running pool."""

import asyncio
import json
import pickle
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray

from raypool import BadRequestError, Client, ConfigError
from raypool.data import build_processor, whole_answer
from raypool.errors import UnavailableError
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    picture,
    user,
)
from tests.support.servers import ROOT, wait_until

pytestmark = pytest.mark.slow

A, B = picture(161, (96, 64)), picture(162, (96, 64))
ASK = "What is this?"
PLAIN = {"temperature": 0, "max_tokens": 4, "chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def client(server):
    with Client() as client:
        yield client


def shown(image):
    return [user({"type": "image_url", "image_url": {"url": image}}, ASK)]


def text_of(stock_qwen, image, **params):
    answer = stock_qwen.remembered([user(image, ASK)], **params)
    return answer["choices"][0]["message"]["content"] or ""


async def test_a_pickled_client_answers_as_stock(client, stock_qwen, tmp_path):
    (file := tmp_path / "a.png").write_bytes(A)
    expected, copy = stock_qwen.chat([user(A, ASK)], **GREEDY), pickle.loads(pickle.dumps(client))
    assert_same(copy.chat(shown(file), **GREEDY), expected)
    assert_same(again := await client.chat_async(shown(A), **GREEDY), expected)
    assert again.trace.sources == ["hit"]
    assert_same_check_fails(client.chat(shown(B), **GREEDY), expected)


def test_a_client_imports_neither_vllm_nor_torch(server):
    script = f"""if True:
        import json, sys, psutil
        from raypool import Client
        client = Client(address={ray.get_runtime_context().gcs_address!r})
        client.chat([dict(role="user", content="Hi")], max_tokens=1)
        list(client.stream([dict(role="user", content="Hi")], max_tokens=1))
        client.generate([dict(type="encoded_text", tokens=[5])], max_tokens=1)
        client.encode({A!r}, return_rows=True)
        client.is_paused()
        print(json.dumps([*sys.modules]))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {*json.loads(done.stdout.splitlines()[-1])} & {"vllm", "torch", "transformers"} == set()


async def test_a_stream_has_the_whole_answer(client):
    def ids(chunks):
        return [id for chunk in chunks for id in getattr(chunk.choices[0], "token_ids", None) or ()]

    expected = client.chat(shown(A), **GREEDY).choices[0].token_ids
    assert ids(client.stream(shown(A), **GREEDY)) == expected
    assert ids([chunk async for chunk in client.stream_async(shown(A), **GREEDY)]) == expected


def test_closing_a_stream_ends_its_request(client):
    def in_flight():
        return sum(listener["in_flight"] for listener in client.stats()["listeners"])

    client.pause(mode="keep")
    try:
        waiting = asyncio.wait_for(anext(client.stream_async([user("Hi")], max_tokens=2)), 1)
        with pytest.raises(TimeoutError):
            asyncio.run(waiting)
        wait_until(lambda: in_flight() == 0, 30)
    finally:
        client.resume()


def test_generate_and_encode_equal_a_pools(client, pool):
    chunks = [{"type": "encoded_text", "tokens": [5, 6]}, {"type": "image", "data": A}]
    ours, theirs = (each.generate(chunks, temperature=0, max_tokens=4) for each in (client, pool))
    assert (ours.prompt_ids, ours.samples) == (theirs.prompt_ids, theirs.samples)
    (ours,), (theirs,) = (each.encode(A, return_rows=True) for each in (client, pool))
    assert (ours.key, ours.layout) == (theirs.key, theirs.layout)
    assert np.array_equal(ours.rows, theirs.rows.numpy())
    assert (client.get_world_size(), client.engine(1).get_world_size()) == (2, 1)


def test_mistakes_are_named(client, tmp_path):
    with pytest.raises(BadRequestError, match="cannot be decoded"):
        next(client.stream(shown(A[:-40])))
    with pytest.raises(BadRequestError, match=r"gone\.png: No such file"):
        client.chat(shown(tmp_path / "gone.png"))
    with pytest.raises(BadRequestError, match=r"not under media\.allowed_paths"):
        client.chat(shown(str(ROOT / "README.md")))
    with pytest.raises(ConfigError, match="no pool called 'other'"):
        Client("other")
    client.close()
    with pytest.raises(UnavailableError, match="the client is closed"):
        client.stats()


def test_an_answer_that_a_pause_aborts_is_asked_for_again(client):
    def ask():
        params = {"max_tokens": 4, "ignore_eos": True}
        return asyncio.run(whole_answer(client, [user("Hi")], params))

    with ThreadPoolExecutor(1) as thread:
        client.pause(mode="keep")
        try:
            answer = thread.submit(ask)
            wait_until(lambda: any(e["running"] for e in client.stats()["engines"]), 30)
            client.pause(mode="abort")
            wait_until(lambda: not any(e["running"] for e in client.stats()["engines"]), 30)
        finally:
            client.resume()
        assert answer.result().counts | {"prompt_tokens": 0} == {
            "finish_reason": "length",
            "prompt_tokens": 0,
            "completion_tokens": 4,
        }


def test_a_stage_adds_each_rows_answer_or_its_error(client, stock_qwen):
    images = [(A, B)[n % 2] for n in range(20)] + [A[:-40], None]
    rows = ray.data.from_items([{"n": n, "image": image} for n, image in enumerate(images)])
    ask, plain = ASK, PLAIN  # the workers cannot import this module

    def request(row):
        image = {"type": "image_url", "image_url": {"url": bytes(row["image"])}}
        content = [image, {"type": "text", "text": ask}]
        return {"messages": [{"role": "user", "content": content}], **plain}

    process = build_processor(
        preprocess=request, postprocess=lambda r: {"n": r["n"], "said": r["generated_text"]}
    )
    *good, broken, missing = sorted(process(rows).take_all(), key=lambda row: row["n"])

    expected = [text_of(stock_qwen, image, **PLAIN) for image in (A, B)]
    assert [row["said"] for row in good] == expected * 10 and expected[0] != expected[1]
    assert not any(row["error"] for row in good)
    assert "cannot be decoded" in broken["error"] and "TypeError" in missing["error"]


@pytest.mark.extended
def test_the_examples(server, stock_qwen, tmp_path, monkeypatch, capsys):
    def run(example, *words):
        monkeypatch.setattr(sys, "argv", [example, *map(str, words)])
        runpy.run_path(ROOT / "examples" / example, run_name="__main__")

    (folder := tmp_path / "photos").mkdir()
    (folder / "a.png").write_bytes(A)
    expected = text_of(stock_qwen, A, temperature=0, max_tokens=16)
    run("ray_tasks.py", folder / "a.png")
    assert f"a.png: {expected!r}\n{expected}\n" in capsys.readouterr().out
    run("ray_dataset.py", folder, tmp_path / "captions")
    (row,) = pq.read_table(tmp_path / "captions").to_pylist()
    assert (row["generated_text"], row["error"]) == (expected, None)
