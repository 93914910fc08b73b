"""SmolVLM-256M at one tile an image, through an attached `Pool`, against stock vLLM."""

import json
import struct
from functools import partial
from io import BytesIO
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

from raypool import BadRequestError, Config, ConfigError, Pool, embeddings_to_uri
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    conversations,
    outcome,
    picture,
    user,
)
from tests.support.servers import ONE_TILE, SMOLVLM

pytestmark = pytest.mark.slow

A, B, C = picture(1), picture(2), picture(3)
CASES, SWAPPED = conversations(A, B), conversations(C, B)


@pytest.fixture(scope="module")
def chat(pool):
    return partial(pool.chat, mm_processor_kwargs=ONE_TILE)


@pytest.fixture(scope="module")
def stock(stock_smolvlm):
    return lambda messages: stock_smolvlm.remembered(
        messages, **GREEDY, mm_processor_kwargs=ONE_TILE
    )


@pytest.mark.parametrize("case", CASES)
def test_answers_equal_stock(chat, stock, case):
    assert_same(chat(CASES[case], **GREEDY), stock(CASES[case]))


@pytest.mark.parametrize("case", [case for case in CASES if case != "no image"])
def test_a_swapped_image_fails_the_same_check(chat, stock, case):
    assert_same_check_fails(chat(SWAPPED[case], **GREEDY), stock(CASES[case]))


def test_two_images_in_the_other_order_fail_the_same_check(chat, stock):
    answer = chat(conversations(B, A)["two images"], **GREEDY)
    assert_same_check_fails(answer, stock(CASES["two images"]))


def test_engines_hold_no_tower_and_encoders_no_language_model(pool):
    with Path(hf_hub_download(SMOLVLM, "model.safetensors")).open("rb") as file:
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
    header.pop("__metadata__")
    # Stored in bfloat16, held in float32.
    sizes = {name: 2 * (t["data_offsets"][1] - t["data_offsets"][0]) for name, t in header.items()}
    tower = sum(size for name, size in sizes.items() if "vision" in name or "connector" in name)

    stats = pool.stats()
    assert stats["encoders"][0]["weight_bytes"] == tower
    assert stats["engines"][0]["weight_bytes"] == sum(sizes.values())


@pytest.mark.parametrize(
    ("typed", "as_text"),
    [
        (["Is <image> a tag?"], ["Is <\u200bimage> a tag?"]),
        (["Is <image> a tag?", A], ["Is <\u200bimage> a tag?", A]),
        (["Is <im", "age> a tag?", A], ["Is <\u200bimage> a tag?", A]),
    ],
    ids=["alone", "before an image", "over two parts"],
)
def test_a_typed_marker_is_text_and_does_not_move_the_image(chat, stock, typed, as_text):
    assert_same(chat([user(*typed)], **GREEDY), stock([user(*as_text)]))


def test_an_over_long_prompt_queues_nothing_and_its_image_is_served_next(pool, chat):
    image, before = picture(20), pool.stats()
    # The text alone fits. With the image's 67 tokens it does not.
    with pytest.raises(BadRequestError, match=r"exceeds model's maximum context length \(384"):
        chat([user(image, " word" * 340)], max_tokens=1)
    assert pool.stats()["images_encoded"] == before["images_encoded"]

    assert chat([user(image, "What is this?")], max_tokens=1).trace.sources == ["miss"]
    assert pool.stats()["images_decoded"] == before["images_decoded"] + 1


def test_one_broken_image_keeps_the_whole_request_from_the_encoder(pool, chat):
    before = pool.stats()["images_encoded"]
    with pytest.raises(BadRequestError, match="image 2: not a known image format"):
        chat([user(picture(21), b"<html>404</html>", "Compare.")])
    assert pool.stats()["images_encoded"] == before


def test_paths_bytes_and_pil_images_give_one_answer(chat, stock, tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    pil = Image.open(BytesIO(A))
    parts = [{"type": "image_url", "image_url": {"url": s}} for s in (tmp_path / "a.png", A, pil)]
    for image in [*parts, {"type": "image_pil", "image_pil": pil}]:
        assert_same(chat([user(image, "What is this?")], **GREEDY), stock(CASES["one image"]))


def test_an_attached_pool_shares_the_cache_and_leaves_the_pool_running(pool, chat):
    first = chat(CASES["one image"], **GREEDY)
    with Pool.attach("default") as attached:
        again = attached.chat(CASES["one image"], **GREEDY, mm_processor_kwargs=ONE_TILE)
    assert again.trace.sources == ["hit"]
    assert outcome(again)[1] == outcome(first)[1]
    assert pool.stats()["healthy"]
    with pytest.raises(Exception, match="the pool is closed"):
        attached.stats()


def test_embeddings_are_refused_unless_configured(chat):
    uri = embeddings_to_uri(torch.zeros(4, 576))
    for kind in ("image_url", "image_embeds"):
        with pytest.raises(
            BadRequestError, match="image 1: this pool takes images, not embeddings"
        ):
            chat([user({"type": kind, kind: {"url": uri}})])


def test_pool_names_are_checked(pool):
    with pytest.raises(ConfigError, match="'default' is already running"):
        Pool(Config(model=SMOLVLM))
    with pytest.raises(ConfigError, match="no pool called 'other'"):
        Pool.attach("other")
