"""The demo's config in a `Pool` of its own, with Ray embedded."""

import asyncio
import runpy

import nbformat
import pytest
import ray
from nbclient import NotebookClient
from PIL import Image

from raypool import Config, Pool
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    conversations,
    encode,
    picture,
    user,
)
from tests.support.servers import ONE_TILE, ROOT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]

A, B, C = picture(1), picture(2), picture(3)
CASES, SWAPPED = conversations(A, B), conversations(C, B)


@pytest.fixture(scope="module")
def pool():
    with Pool(ROOT / "configs" / "cpu-demo.yaml") as pool:
        wait_until(lambda: pool.stats()["encoders"][0]["graphs"] != "compiling")
        yield pool


@pytest.fixture(scope="module")
def stock(stock_smolvlm):
    return lambda messages: stock_smolvlm.remembered(
        messages, **GREEDY, mm_processor_kwargs=ONE_TILE
    )


async def test_a_batch_that_mixes_requests_equals_stock_on_the_compiled_tower(pool, stock):
    prompts = [[user(picture(seed), "What is this?")] for seed in range(10, 15)]
    before = pool.stats()

    answers = await asyncio.gather(*(pool.chat_async(prompt, **GREEDY) for prompt in prompts))

    after = pool.stats()
    assert after["images_encoded"] - before["images_encoded"] == len(prompts)
    assert after["router"]["batches"] - before["router"]["batches"] < len(prompts)
    assert after["encoders"][0]["graph_runs"] > 0
    assert after["encoders"][0]["eager_runs"] == before["encoders"][0]["eager_runs"]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, stock(prompt))
    for prompt, neighbours in zip(prompts, answers[1:], strict=False):
        assert_same_check_fails(neighbours, stock(prompt))


def test_the_transformers_backend_gives_the_vllm_backends_answers(pool):
    config = Config.load(ROOT / "configs" / "cpu-demo.yaml").model_dump()
    config |= {"name": "other tower", "encoder": {"backend": "transformers", "graphs": "off"}}
    with Pool(config) as other:
        for case in ("one image", "two images", "an earlier turn's image"):
            assert_same(other.chat(CASES[case], **GREEDY), pool.chat(CASES[case], **GREEDY))
        swapped = other.chat(SWAPPED["one image"], **GREEDY)
    assert_same_check_fails(swapped, pool.chat(CASES["one image"], **GREEDY))


def test_the_demo_shows_answers_timings_hits_and_the_compiled_tower(pool, capsys):
    own = encode(Image.new("RGB", (64, 48), "green"), "JPEG")
    runpy.run_path(ROOT / "examples" / "demo.py")["show"](pool, own, "Is [bold] this green?")
    shown = capsys.readouterr().out
    assert "OPEN" in shown
    assert "Is [bold] this green?" in shown
    assert shown.count("miss, compiled tower") == 4
    assert shown.count("cache hit  |") == 3
    assert shown.count("encode ") == 7


def test_the_notebook_shows_images_beside_answers_and_the_cache_at_work(pool, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    first, second = (o["data"]["text/html"] for o in outputs if "text/html" in o.get("data", ()))
    assert first.count("<img") == first.count("cache miss") == second.count("cache hit") == 2
    assert "red" in first.lower().split("</td>")[1] and "blue" in first.lower().split("</td>")[4]
    assert "Images encoded for it: 0" in str(outputs)
