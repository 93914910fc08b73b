"""SmolVLM-256M at one tile per image, through `Pool`, against stock vLLM."""

import asyncio
import json
import runpy
import struct
from io import BytesIO
from pathlib import Path

import nbformat
import pytest
import ray
import torch
from huggingface_hub import hf_hub_download
from nbclient import NotebookClient
from PIL import Image

from raypool import BadRequestError, Config, ConfigError, Pool, embeddings_to_uri
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    conversations,
    encode,
    outcome,
    part,
    picture,
    user,
)
from tests.support.servers import ONE_TILE, ROOT, SMOLVLM, wait_until

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("case", CASES)
def test_answers_equal_stock(pool, stock, case):
    assert_same(pool.chat(CASES[case], **GREEDY), stock(CASES[case]))


@pytest.mark.parametrize("case", [case for case in CASES if case != "no image"])
def test_a_swapped_image_fails_the_same_check(pool, stock, case):
    assert_same_check_fails(pool.chat(SWAPPED[case], **GREEDY), stock(CASES[case]))


def test_two_images_in_the_other_order_fail_the_same_check(pool, stock):
    answer = pool.chat(conversations(B, A)["two images"], **GREEDY)
    assert_same_check_fails(answer, stock(CASES["two images"]))


@pytest.mark.extended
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


def test_engines_hold_no_tower_and_encoders_no_language_model(pool):
    with Path(hf_hub_download(SMOLVLM, "model.safetensors")).open("rb") as file:
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
    header.pop("__metadata__")
    # Stored in bfloat16, held in float32.
    sizes = {name: 2 * (t["data_offsets"][1] - t["data_offsets"][0]) for name, t in header.items()}
    tower = sum(size for name, size in sizes.items() if "vision" in name or "connector" in name)

    stats = pool.stats()
    assert stats["encoders"][0]["weight_bytes"] == tower
    assert stats["engines"][0]["weight_bytes"] == sum(sizes.values()) - tower


def test_the_prefix_cache_tells_images_apart(pool):
    first, other, again = (pool.chat([user(i, "Describe it.")], **GREEDY) for i in (A, B, A))
    assert_same(again, first)
    assert_same_check_fails(other, first)


def test_two_images_under_one_client_uuid_get_their_own_answers(pool, stock):
    for image in (A, B):
        answer = pool.chat([user({**part(image), "uuid": "same"}, "What is this?")], **GREEDY)
        assert_same(answer, stock([user(image, "What is this?")]))


@pytest.mark.parametrize(
    ("typed", "as_text"),
    [
        (["Is <image> a tag?"], ["Is <\u200bimage> a tag?"]),
        (["Is <image> a tag?", A], ["Is <\u200bimage> a tag?", A]),
        (["Is <im", "age> a tag?", A], ["Is <\u200bimage> a tag?", A]),
    ],
    ids=["alone", "before an image", "over two parts"],
)
def test_a_typed_marker_is_text_and_does_not_move_the_image(pool, stock, typed, as_text):
    assert_same(pool.chat([user(*typed)], **GREEDY), stock([user(*as_text)]))


def test_an_over_long_prompt_queues_nothing_and_its_image_is_served_next(pool):
    image, before = picture(20), pool.stats()
    # The text alone fits. With the image's 67 tokens it does not.
    with pytest.raises(BadRequestError, match="longer than the maximum model length of 2048"):
        pool.chat([user(image, " word" * 2000)], max_tokens=1)
    assert pool.stats()["images_encoded"] == before["images_encoded"]

    assert pool.chat([user(image, "What is this?")], max_tokens=1).trace.sources == ["miss"]
    assert pool.stats()["images_decoded"] == before["images_decoded"] + 1


def test_one_broken_image_keeps_the_whole_request_from_the_encoder(pool):
    before = pool.stats()["images_encoded"]
    with pytest.raises(BadRequestError, match="image 2: not a known image format"):
        pool.chat([user(picture(21), b"<html>404</html>", "Compare.")])
    assert pool.stats()["images_encoded"] == before


def test_paths_bytes_and_pil_images_give_one_answer(pool, stock, tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    pil = Image.open(BytesIO(A))
    parts = [{"type": "image_url", "image_url": {"url": s}} for s in (tmp_path / "a.png", A, pil)]
    for image in [*parts, {"type": "image_pil", "image_pil": pil}]:
        assert_same(pool.chat([user(image, "What is this?")], **GREEDY), stock(CASES["one image"]))


def test_an_attached_pool_shares_the_cache_and_leaves_the_pool_running(pool):
    first = pool.chat(CASES["one image"], **GREEDY)
    with Pool.attach("default") as attached:
        again = attached.chat(CASES["one image"], **GREEDY)
    assert again.trace.sources == ["hit"]
    assert outcome(again)[1] == outcome(first)[1]
    assert pool.stats()["healthy"]
    with pytest.raises(Exception, match="the pool is closed"):
        attached.stats()


@pytest.mark.extended
def test_the_transformers_backend_gives_the_vllm_backends_answers(pool):
    config = Config.load(ROOT / "configs" / "cpu-demo.yaml").model_dump()
    config |= {"name": "other tower", "encoder": {"backend": "transformers", "graphs": "off"}}
    with Pool(config) as other:
        for case in ("one image", "two images", "an earlier turn's image"):
            assert_same(other.chat(CASES[case], **GREEDY), pool.chat(CASES[case], **GREEDY))
        swapped = other.chat(SWAPPED["one image"], **GREEDY)
    assert_same_check_fails(swapped, pool.chat(CASES["one image"], **GREEDY))


def test_embeddings_are_refused_unless_configured(pool):
    uri = embeddings_to_uri(torch.zeros(4, 576))
    for kind in ("image_url", "image_embeds"):
        with pytest.raises(
            BadRequestError, match="image 1: this pool takes images, not embeddings"
        ):
            pool.chat([user({"type": kind, kind: {"url": uri}})])


def test_pool_names_are_checked(pool):
    with pytest.raises(ConfigError, match="'default' is already running"):
        Pool(Config(model=SMOLVLM))
    with pytest.raises(ConfigError, match="no pool called 'other'"):
        Pool.attach("other")


@pytest.mark.extended
def test_the_demo_shows_answers_timings_hits_and_the_compiled_tower(pool, capsys):
    own = encode(Image.new("RGB", (64, 48), "green"), "JPEG")
    runpy.run_path(ROOT / "examples" / "demo.py")["show"](pool, own, "Is [bold] this green?")
    shown = capsys.readouterr().out
    assert "OPEN" in shown
    assert "Is [bold] this green?" in shown
    assert shown.count("miss, compiled tower") == 4
    assert shown.count("cache hit  |") == 3
    assert shown.count("encode ") == 7


@pytest.mark.extended
def test_the_notebook_shows_images_beside_answers_and_the_cache_at_work(pool, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    first, second = (o["data"]["text/html"] for o in outputs if "text/html" in o.get("data", ()))
    assert first.count("<img") == first.count("cache miss") == second.count("cache hit") == 2
    assert "red" in first.lower().split("</td>")[1] and "blue" in first.lower().split("</td>")[4]
    assert "Images encoded for it: 0" in str(outputs)
