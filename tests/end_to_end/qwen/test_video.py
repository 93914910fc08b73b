"""Video, wherever images go."""

import asyncio
import json

import pyarrow.parquet as pq
import pytest
import torch
from pydantic import ByteSize
from transformers import AutoProcessor

from raypool import BadRequestError
from raypool.frontend.response_room import ResponseRoom
from raypool.router.router import Router
from raypool.runtime.channel import Channel
from tests.support.clips import (
    assert_differs,
    assert_frames_are_reused,
    assert_video_parity,
    audio_part,
    b64,
    frames,
    sound,
    video,
    video_part,
)
from tests.support.jobs import job_runner
from tests.support.prompts import GREEDY, assert_same, outcome, picture, user
from tests.support.recordings import record
from tests.support.routes import BATCH, RESPONSES, body_for, gist
from tests.support.servers import file_server

pytestmark = pytest.mark.slow
GENERATE, RENDER = "/inference/v1/generate", "/v1/chat/completions/render"
SAMPLING = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


def clip(seed):
    return video(frames(range(seed, seed + 4)))


def at(url, **fields):
    return {"type": "video_url", "video_url": {"url": url}, **fields}


def test_answers_equal_stocks(server, stock_qwen):
    assert_video_parity(server.chat, stock_qwen)


@pytest.mark.parametrize("route", [BATCH, "/invocations", "/tokenize", RESPONSES])
def test_the_other_chat_routes_equal_stocks(server, stock_qwen, route):
    messages = [user(video_part(clip(80)), "?")]
    field = "input" if route == RESPONSES else "messages"
    body = body_for(route) | {field: [messages] if route == BATCH else messages}
    server.wait(), stock_qwen.wait()
    ours, theirs = (gist(each.http.post(route, json=body)) for each in (server, stock_qwen))
    assert ours == theirs


def test_a_stream_equals_stocks_answer(server, stock_qwen):
    messages = [user(video_part(clip(90)), "?")]
    lines = server.post(messages, **GREEDY, stream=True).text.splitlines()
    events = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    tokens = [token for event in events for token in event.get("token_ids") or ()]
    assert tokens == outcome(stock_qwen.chat(messages, **GREEDY))[1]


def test_frames_that_shrink_as_they_are_decoded_give_stocks_answer(server, stock_qwen):
    messages = [user(video_part(video(frames(range(7), (640, 360)), "mp4", "h264")), "?")]
    small = {"mm_processor_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 100_000}}}
    assert_same(*(each.chat(messages, **GREEDY, **small) for each in (server, stock_qwen)))


def test_a_recording_with_pauses_gives_stocks_answer_about_its_even_twin(server, stock_qwen):
    shown, held = frames(range(120, 124)), [0, 1, 1, 1, 1, 1, 2, 3]
    recording = record(shown, [0, 500, 3000, 3500], 4000, "matroska", "ffv1", "bgr0")
    expected = stock_qwen.chat([user(video_part(video([shown[n] for n in held])), "?")], **GREEDY)
    # As a browser's FileReader writes it.
    part = at(f"data:video/x-matroska;codecs=ffv1,opus;base64,{b64(recording)}")
    assert_same(server.chat([user(part, "?")], **GREEDY), expected)
    assert_differs(stock_qwen.chat([user(video_part(recording), "?")], **GREEDY), expected)


def test_a_lone_frame_is_repeated_as_the_last_of_an_odd_number_is(server, stock_qwen):
    twice = {"media_io_kwargs": {"video": {"frames_indices": [0, 0]}}}
    expected = stock_qwen.chat([user(video_part(frames([95, 95])), "?")], **GREEDY, **twice)
    assert_same(server.chat([user(video_part(frames([95])), "?")], **GREEDY), expected)
    in_a_file = server.chat([user(video_part(video(frames([95]))), "?")], **GREEDY)
    assert outcome(in_a_file)[0] == outcome(expected)[0]


def test_a_window_and_a_still_scene_encode_only_their_new_frames(server, stock_qwen):
    assert_frames_are_reused(
        server.chat, stock_qwen, lambda: server.stats()["router"]["rows_encoded"]
    )


def test_a_clip_is_decoded_once_however_it_comes_unless_it_is_sampled_otherwise(server, folder):
    (path := folder / "allowed" / "clip.mkv").write_bytes(file := video(frames(range(20, 28))))
    before = server.stats()["images_decoded"]
    first = server.chat([user(video_part(file) | {"uuid": "clip"}, "?")], **GREEDY)
    with file_server(path.parent) as site:
        for part in (at(path.as_uri()), at(f"{site}/clip.mkv"), at(None, uuid="clip")):
            assert_same(server.chat([user(part, "?")], **GREEDY), first)
    assert server.stats()["images_decoded"] == before + 1
    slower = {"media_io_kwargs": {"video": {"fps": 1}}}
    fewer = server.chat([user(video_part(file), "?")], **GREEDY, **slower)
    assert len(outcome(fewer)[0]) < len(outcome(first)[0])


def test_a_bad_clip_is_a_400_that_names_it(server):
    def refusal(*contents, **params):
        response = server.post([user(*contents)], **params)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]

    good, cut = video_part(clip(30)), video_part(clip(40)[:-2000])
    assert "video 2: the file is cut short" in refusal(picture(1), good, cut)
    assert "video 1: the file has no video track" in refusal(video_part(sound(1)))
    assert "takes no audio, only image and video" in refusal(audio_part(sound(1)))
    assert "use_audio_in_video" in refusal(good, mm_processor_kwargs={"use_audio_in_video": True})


def test_the_token_routes_equal_stocks_by_tensors_key_or_url(server, stock_qwen):
    def generate(on, **body):
        answer = on.call(GENERATE, **body | {"sampling_params": SAMPLING})
        return answer["choices"][0]["token_ids"]

    messages = [user(part := video_part(clip(50)), "and", picture(51, (64, 64)))]
    expected = outcome(stock_qwen.chat(messages, **GREEDY))[1]
    theirs, ours = (each.call(RENDER, messages=messages) for each in (stock_qwen, server))
    assert ours["token_ids"] == theirs["token_ids"]
    assert ours["features"]["mm_placeholders"] == theirs["features"]["mm_placeholders"]
    assert generate(server, **theirs) == generate(stock_qwen, **ours) == expected
    by_key = ours | {"features": ours["features"] | {"kwargs_data": None}}
    assert generate(server, **ours) == generate(server, **by_key) == expected

    alone = server.call("/tokenize", messages=[user(part)])["tokens"]
    parts = [{"type": "video_url", "url": part["video_url"]["url"]}]
    expected = outcome(stock_qwen.chat([user(part)], **GREEDY))[1]
    assert generate(server, token_ids=alone, content_parts=parts) == expected

    # An engine would die looking for the frames of this span.
    start = by_key["features"]["mm_placeholders"]["video"][0]["offset"]
    marks = [*by_key["token_ids"]]
    marks[start : start + 7] = [marks[0]] * 7
    response = server.http.post(GENERATE, json=by_key | {"token_ids": marks, "sampling_params": {}})
    assert response.status_code == 400 and "video 1: " in response.text


def test_the_pool_encodes_renders_and_generates(pool, server, qwen):
    shown = frames(range(60, 64))
    (moving,) = pool.encode(file := video(shown), modality="video", return_rows=True)
    assert (moving.layout.grid[0], len(moving.rows)) == (2, moving.layout.cost)
    (entry,) = server.call("/v1/encode", videos=[video_part(file)["video_url"]["url"]])["data"]
    assert (entry["key"], entry["source"]) == (moving.key, "hit")

    rendered = pool.render(chunks := [{"type": "video", "data": file}])
    assert (rendered.prompt_ids, rendered.keys) == (moving.layout.tokens, [moving.key])
    processor = AutoProcessor.from_pretrained(qwen)
    # vLLM's tower normalizes frames as it does images. Published checkpoints have both alike.
    norm = {name: getattr(processor.image_processor, name) for name in ("image_mean", "image_std")}
    expected = processor.video_processor(
        [shown], do_sample_frames=False, return_tensors="pt", **norm
    )
    for name in ("pixel_values_videos", "video_grid_thw"):
        torch.testing.assert_close(rendered.tensors[name], expected[name])
    assert pool.generate(chunks, max_tokens=1).trace.sources == ["hit"]
    with pytest.raises(BadRequestError, match="video 1: expected a data:"):
        pool.encode(shown[0], modality="video")


def test_jobs_answer_and_embed_a_folder_of_clips(pool, stock_qwen, tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.mkv").write_bytes(file := clip(70))
    (folder / "b.mp4").write_bytes(b"not a video")
    run = job_runner(monkeypatch)
    run("batch", folder, tmp_path / "answers", "--prompt", "?", "--max-tokens", 8)
    good, bad = pq.read_table(tmp_path / "answers").to_pylist()
    expected = stock_qwen.chat([user(video_part(file), "?")], temperature=0, max_tokens=8)
    assert good["text"] == (expected["choices"][0]["message"]["content"] or "")
    assert bad["error"].startswith("video 1: ")
    run("embed", folder, tmp_path / "rows")
    row, _ = pq.read_table(tmp_path / "rows").to_pylist()
    assert (
        row["key"] == pool.encode(file, modality="video")[0].key
        and len(row["rows"]) == row["layout"]["cost"]
    )


@pytest.mark.parametrize("route", ["/v1/encode", RENDER])
async def test_an_oversized_response_is_refused_before_a_clip_is_decoded(
    route, server, connect, monkeypatch
):
    def body(*seeds):
        parts = [video_part(clip(seed + 10 * len(route))) for seed in seeds]
        if route == RENDER:
            return {"messages": [{"role": "user", "content": parts}]}
        return {"videos": [part["video_url"]["url"] for part in parts], "return_rows": True}

    def never_decoding(channel, method, *args, call=Channel.call, **kwargs):
        if method is Router.prepare:
            return asyncio.Event().wait()
        return call(channel, method, *args, **kwargs)

    # The limit has room for three such clips, and not for four.
    limit = ByteSize(3.3 * len(server.http.post(route, json=body(7000)).content))
    monkeypatch.setattr("raypool.frontend.frontend.ResponseRoom", lambda _: ResponseRoom(limit))
    monkeypatch.setattr("raypool.frontend.response_room._FORECAST_AFTER_S", 0)
    http = await connect()
    assert (await http.post(route, json=body(7000, 7001, 7001))).status_code == 200
    monkeypatch.setattr(Channel, "call", never_decoding)
    refused = await asyncio.wait_for(http.post(route, json=body(7000, 7002, 7003, 7003)), 120)
    assert refused.status_code == 400 and "server.max_response_size" in refused.text
