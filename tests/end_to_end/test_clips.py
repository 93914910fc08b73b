"""Video and audio in each family of docs/models.md, against stock vLLM."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from raypool import BadRequestError, Pool
from tests.support.checkpoints import TEXT, build, chat_template
from tests.support.clips import (
    assert_audio_parity,
    assert_frames_are_reused,
    assert_video_parity,
    audio_part,
    document,
    frames,
    sound,
    video,
    video_part,
)
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, picture, user
from tests.support.recordings import dub, tones
from tests.support.servers import BIN, ROOT, stock_vllm, wait_until

pytestmark = pytest.mark.slow


SIDES = "encoders", "engines"


def assert_encoded_on(side, pool):
    stats = pool.stats()
    in_engines = stats["images_encoded"] if side == "engines" else 0
    assert stats["images_encoded"] and stats["router"]["images_encoded_in_engines"] == in_engines


def config_of(model, **sections):
    return {
        "model": model,
        "engine": {"args": {"max_model_len": 2048, "trust_request_mm_kwargs": True}},
    } | sections


def test_a_model_with_both_towers_serves_audio_and_mixes_all_three(tmp_path):
    config = config_of(build("qwen2_5_omni", tmp_path), encoder={"graphs": "off"})
    with stock_vllm(config["model"], tmp_path) as stock, Pool(config) as pool:
        assert_audio_parity(pool.chat, stock)
        wave = tones(1, 2, 16_000)
        halves = (dub(half, 16_000, "ipod", "alac", "stereo") for half in np.split(wave, 2))
        expected = stock.chat([user(audio_part(dub(wave, 16_000)), "?")], **GREEDY)
        assert_same(pool.chat([user(audio_part(b"".join(halves)), "?")], **GREEDY), expected)
        parts = audio_part(sound(7)), picture(7), video_part(video(frames(range(6))))
        for messages in ([user(*parts, "?")], [user(*parts[::-1], parts[0], "?")]):
            assert_same(pool.chat(messages, **GREEDY), stock.chat(messages, **GREEDY))


@pytest.mark.extended
def test_a_model_without_images_serves_audio(tmp_path):
    model = build("qwen2_audio", tmp_path)
    with stock_vllm(model, tmp_path) as stock, Pool(config_of(model)) as pool:
        assert_audio_parity(pool.chat, stock)


@pytest.mark.extended
@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe", "internvl", "llava_onevision"]
)
def test_video_equals_stock_and_its_frames_are_reused_and_spread(family, tmp_path):
    config = config_of(build(family, tmp_path), encoder={"replicas": 2, "graphs": "off"})
    with stock_vllm(config["model"], tmp_path) as stock, Pool(config) as pool:
        pool.encode(video(frames(range(50, 58))), modality="video")
        assert all(encoder["eager_runs"] for encoder in pool.stats()["encoders"])
        assert_video_parity(pool.chat, stock)
        assert_frames_are_reused(pool.chat, stock, lambda: pool.stats()["router"]["rows_encoded"])
        if family == "qwen2_5_vl":  # whose positions follow the time
            with pytest.raises(BadRequestError, match="the model has positions for"):
                pool.chat([user(video_part(video(frames(range(4)), fps=Fraction(1, 3000))))])


@pytest.mark.extended
@pytest.mark.parametrize("family", ["glm4v", "glm_ocr"])
def test_video_that_is_encoded_whole_equals_stock(family, tmp_path):
    config = config_of(build(family, tmp_path), encoder={"graphs": "off"})
    with stock_vllm(config["model"], tmp_path) as stock:
        for side in SIDES:
            with Pool(config | {"router": {"encode_on": side}}) as pool:
                assert_video_parity(pool.chat, stock, most_videos=1)
                assert_encoded_on(side, pool)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_omni", "gemma4"])
def test_video_and_audio_equal_stock_on_either_side(family, tmp_path):
    config = config_of(build(family, tmp_path), encoder={"graphs": "off"})
    parts = audio_part(sound(7)), picture(7), video_part(video(frames(range(10, 14))))
    with stock_vllm(config["model"], tmp_path) as stock:
        for side in SIDES:
            with Pool(config | {"router": {"encode_on": side}}) as pool:
                assert_video_parity(pool.chat, stock)
                assert_audio_parity(pool.chat, stock)
                for messages in ([user(*parts[::-1], parts[0], "?")], [user(*parts, "?")]):
                    expected = stock.chat(messages, **GREEDY)
                    assert_same(pool.chat(messages, **GREEDY), expected)
                other = [user(audio_part(sound(8)), *parts[1:], "?")]
                assert_same_check_fails(pool.chat(other, **GREEDY), expected)
                assert_encoded_on(side, pool)


@pytest.mark.extended
def test_qwen3_omni_pads_its_audio_on_either_side_and_refuses_spans_that_touch(tmp_path):
    """Spans that touch crash stock vLLM's engine. This template lacks the tokens between them."""
    config = config_of(build("qwen3_omni", tmp_path), encoder={"graphs": "off"})
    bare = chat_template("<|image_pad|>", audio="<|audio_pad|>")
    (tmp_path / "qwen3_omni" / "chat_template.jinja").write_text(bare)
    heard, made = sound(1), []
    for side in SIDES:
        with Pool(config | {"router": {"encode_on": side}}) as pool:
            with pytest.raises(BadRequestError, match="a token of text after each"):
                pool.chat([user(audio_part(sound(2)), picture(2), "?")], **GREEDY)
            pool.chat([user(audio_part(heard), "?", picture(1))], **GREEDY)
            (item,) = pool.encode(heard, modality="audio", return_rows=True)
            assert_encoded_on(side, pool)
            made.append(item.rows)
    own, padding = made[0].split([TEXT["hidden_size"], 2 * TEXT["hidden_size"]], dim=1)
    assert own.all() and not padding.any()
    torch.testing.assert_close(*made)


@pytest.mark.extended
async def test_qwen3_omni_takes_a_step_whose_chunks_alternate_between_video_and_audio(tmp_path):
    """vLLM takes such a step for one interleaved clip, and then fails on audio that has padding."""
    model = build("qwen3_omni", tmp_path)
    config = config_of(model, encoder={"graphs": "off"}, router={"encode_on": "encoders"})
    config["engine"]["args"]["long_prefill_token_threshold"] = 2

    def clip(seed, is_audio):  # either has about 140 tokens
        moving = video(frames([seed, seed + 1]))
        return audio_part(sound(seed, 11)) if is_audio else video_part(moving)

    # Each prompt has its turn at audio, so it does not matter which is in the middle of the batch.
    prompts = [[user(*(clip(3 * n + at, at == n) for at in range(3)), "?")] for n in range(3)]
    with stock_vllm(model, tmp_path) as stock, Pool(config) as pool:
        await pool.pause_async("keep")  # so that they begin together
        answers = asyncio.gather(*(pool.chat_async(each, **GREEDY) for each in prompts))
        await asyncio.to_thread(wait_until, lambda: pool.stats()["images_encoded"] >= 9, 60)
        await pool.resume_async()
        for messages, answer in zip(prompts, await answers, strict=True):
            assert_same(answer, stock.chat(messages, **GREEDY))
        assert pool.stats()["engines"][0]["restarts"] == 0


@pytest.mark.extended
def test_stored_clips_preload_and_the_check_passes(tmp_path):
    model = build("qwen2_5_omni", tmp_path)
    (folder := tmp_path / "in").mkdir()
    (folder / "a.mkv").write_bytes(moving := video(frames(range(4))))
    (folder / "b.wav").write_bytes(heard := sound(1))
    command = [BIN / "raypool", "embed", model, "--input", folder, "--output", tmp_path / "rows"]
    subprocess.run(command, check=True)
    messages = [user(video_part(moving), audio_part(heard), "?")]
    config = config_of(model, cache={"preload": tmp_path / "rows"})
    with stock_vllm(model, tmp_path) as stock, Pool(config) as pool:
        assert_same(pool.chat(messages, **GREEDY), stock.chat(messages, **GREEDY))
        assert (pool.stats()["images_decoded"], pool.stats()["images_encoded"]) == (0, 0)
    command = [BIN / "raypool", "check", model, "--max-model-len=2048"]
    shown = subprocess.check_output(command, text=True)
    assert all(name in shown for name in ("a video", "a sound", "one of each", "check passed"))


@pytest.mark.extended
def test_a_decoder_that_hangs_or_crashes_fails_its_clip_alone(qwen, tmp_path, monkeypatch):
    """An image passes it on the same preprocessor."""
    monkeypatch.setenv("FAULTY_DECODER", str(began := tmp_path / "began"))
    config = {"model": qwen, "engine": {"replicas": 0}, "preprocessor": {"replicas": 1}}
    config |= {"encoder": {"graphs": "off"}, "recovery": {"stuck_after_s": 10, "max_tries": 2}}
    with Pool(config) as pool, ThreadPoolExecutor(1) as thread:
        (slow := tmp_path / "slow").touch()  # 2 s for each frame, which is no hang
        assert pool.encode(video(frames(range(8))), modality="video")
        slow.unlink()
        hanging = thread.submit(pool.encode, video(frames([1])) + b"hang", modality="video")
        wait_until(began.exists, 60)
        assert pool.encode(picture(1)) and pool.stats()["preprocessors"][0]["restarts"] == 0
        assert "video 1: 2 preprocessors died or stuck on it" in str(hanging.exception())
        crashing = thread.submit(pool.encode, video(frames([2])) + b"crash", modality="video")
        assert pool.encode(picture(2)) and pool.encode(video(frames([3, 4])), modality="video")
        assert "video 1: 2 preprocessors died or stuck on it" in str(crashing.exception())


@pytest.mark.extended
def test_the_example_turns_a_pdf_into_markdown(tmp_path):
    lines = "The harbour opens at nine.", "Ferries leave every hour."
    pages = [Image.new("RGB", (900, 300), "white") for _ in lines]
    for page, line in zip(pages, lines, strict=True):
        ImageDraw.Draw(page).text((60, 100), line, "black", font_size=40)
    (folder := tmp_path / "pdfs").mkdir()
    (folder / "notice.pdf").write_bytes(document(pages, resolution=144))
    example = [sys.executable, ROOT / "examples" / "pdfs_to_markdown.py", folder, tmp_path / "out"]
    subprocess.run([*example, "--max-tokens=64"], check=True)
    text = (tmp_path / "out" / "notice.md").read_text()
    assert 0 <= text.find(lines[0]) < text.find(lines[1]) and "<" not in text
