"""The images that people really send, the limits on them, and input that makes no sense."""

import asyncio
import base64
import json
import re
import threading
from contextlib import suppress
from io import BytesIO

import numpy as np
import pybase64
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from raypool import BadRequestError
from raypool.frontend import file_keys
from raypool.frontend.http import replies
from raypool.media.samples import noise
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    data_uri,
    encode,
    outcome,
    picture,
    user,
)
from tests.support.servers import file_server
from tests.support.strategies import JSON, damaged, data_uris
from tests.support.wire import GENERATE, RENDER, events, refusal, span_of, with_features

pytestmark = pytest.mark.slow

A = picture(41, (96, 64))


def at(url):
    return [user({"type": "image_url", "image_url": {"url": url}}, "What is this?")]


def test_every_way_of_giving_an_image_gives_one_answer(server, pool, folder):
    (path := folder / "allowed" / "a b.png").write_bytes(A)
    expected, pil = server.chat(at(data_uri(A)), **GREEDY), Image.open(BytesIO(A))
    with file_server(path.parent) as site:
        urls = [
            f"{site}/a%20b.png",
            path.as_uri(),
            "data:image/jpeg;charset=utf-8;base64," + base64.encodebytes(A).decode(),
            "data:text/plain;base64," + base64.urlsafe_b64encode(A).decode().rstrip("="),
        ]
        for url in urls:
            assert_same(server.chat(at(url), **GREEDY), expected)
    array = np.array(pil)
    for source in (path, A, bytearray(A), pil, array, torch.from_numpy(array).permute(2, 0, 1)):
        assert_same(pool.chat(at(source), **GREEDY), expected)
    outside = (folder / "pool.yaml").as_uri()
    assert "not under media.allowed_paths" in refusal(server.post(at(outside)))


def test_a_refusal_names_what_is_really_wrong(server):
    def cause(path="/v1/chat/completions", **body):
        json_type = {"Content-Type": "application/json"}
        return refusal(server.http.post(path, content=json.dumps(body), headers=json_type))

    tools = [{"type": "function", "function": {"name": "cut \ud83d"}}]
    for body in (
        {"messages": [user(A, "cut \ud83d")]},
        {"messages": [user("Hi")], "tools": tools},
        {"path": "/v1/completions", "prompt": "cut \ud83d"},
        {"path": "/tokenize", "prompt": "cut \ud83d"},
    ):
        assert "half of a character" in cause(**body)
    cut = {"truncate_prompt_tokens": 3}
    assert "left after truncate_prompt_tokens" in cause(messages=at(data_uri(A)), **cut)
    assert "base64 alone" in cause(messages=at(base64.b64encode(A).decode()))


def test_a_span_without_its_image_is_refused_and_a_stray_token_is_not(server):
    rendered = server.call(RENDER, messages=at(data_uri(A)), max_tokens=1)
    blind = rendered | {"features": None}
    assert "but none came with them" in refusal(server.http.post(GENERATE, json=blind))
    completion = {"prompt": rendered["token_ids"], "max_tokens": 1}
    assert "none came with" in refusal(server.http.post("/v1/completions", json=completion))
    stray = [*rendered["token_ids"], span_of(rendered)[0], 5]
    assert server.call(GENERATE, **rendered | {"token_ids": stray})["choices"]


def test_rotated_and_transparent_files_equal_stock(server, stock_qwen):
    upright, exif = Image.open(BytesIO(A)), Image.Exif()
    exif[0x0112] = 6
    rotated = encode(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    (faded := upright.copy()).putalpha(100)
    for file in (rotated, encode(faded), encode(upright.convert("CMYK"), "JPEG")):
        assert_same(server.chat([user(file)], **GREEDY), stock_qwen.chat([user(file)], **GREEDY))
    opaque = stock_qwen.chat([user(A)], **GREEDY)
    assert_same_check_fails(server.chat([user(encode(faded))], **GREEDY), opaque)


@pytest.mark.parametrize("size", [(1, 1), (22, 3), (3, 22), (1093, 5)], ids=str)
def test_an_odd_size_is_answered_or_names_the_models_limit_before_streaming(server, size):
    response = server.post([user(encode(noise(size)))], stream=True, max_tokens=2)
    if size == (1093, 5):
        assert "image 1: absolute aspect ratio must be smaller than 200" in refusal(response)
    else:
        assert events(response)[-1]["choices"][0]["finish_reason"]


async def test_the_neighbours_of_a_broken_image_are_served(pool):
    broken = [encode(noise((64, 64)), "JPEG")[:-128], b"<html>Bad gateway</html>", b""]
    files = [picture(42, (96, 64)), *broken, picture(43, (96, 64))]
    requests = (pool.chat_async([user(A, file)], max_tokens=1) for file in files)
    first, *errors, last = await asyncio.gather(*requests, return_exceptions=True)
    assert first.choices and last.choices
    for error, cause in zip(errors, ("truncated", "not a known image", "empty"), strict=True):
        assert error.status == 400 and str(error).startswith("image 2: ") and cause in str(error)


def test_each_limit_is_refused_by_name(server):
    body = b'{"messages": "' + b"a" * (9 << 20) + b'"}'
    headers = {"content-type": "application/json"}
    for content in (body, iter([body])):  # with a Content-Length, and without
        response = server.http.post("/v1/chat/completions", content=content, headers=headers)
        assert "server.max_body_size (8.0MiB)" in refusal(response, 413)
    # Only a header: had it been decoded, the error would be about the missing pixels.
    bomb = encode(Image.new("1", (5000, 5000)))[:100]
    assert "image 1: more pixels than media.max_image_pixels" in refusal(server.post([user(bomb)]))
    assert "at most 4 (the model's limit, or limit_mm" in refusal(server.post([user(*[A] * 5)]))
    response = server.http.post("/v1/encode", json={"images": [data_uri(A)] * 7})
    assert "media.max_images is 6" in refusal(response)


@pytest.mark.parametrize(
    ("module", "step"),
    [(replies, "_parse"), (pybase64, "b64decode"), (file_keys, "key_of")],
    ids=["json", "base64", "hash"],
)
async def test_health_and_streams_go_on_while_many_large_images_are_read(
    connect, monkeypatch, module, step
):
    """The step blocks until both have been served, which they could not be from behind it."""
    http, work = await connect(), getattr(module, step)
    reached, served = threading.Event(), threading.Event()

    def slow(*args, **kwargs):
        if len(repr(args)) > 100_000:
            reached.set()
            assert served.wait(120)
        return work(*args, **kwargs)

    monkeypatch.setattr(module, step, slow)
    body = {"messages": [user(encode(noise((224, 224))))], "max_tokens": 1}
    images = asyncio.gather(*(http.post("/v1/chat/completions", json=body) for _ in range(40)))
    while not reached.is_set():
        await asyncio.sleep(0.01)
    text = {"messages": [user("Hi")], "max_tokens": 4, "stream": True}
    health, stream = await http.get("/health"), await http.post("/v1/chat/completions", json=text)
    served.set()
    assert health.status_code == 200 and events(stream)
    assert {response.status_code for response in await images} == {200}


def as_json(body):
    """In ASCII, which can spell half of a surrogate pair."""
    return {"content": json.dumps(body), "headers": {"content-type": "application/json"}}


def pillow_reads(file):
    with suppress(Exception):
        return bool(Image.open(BytesIO(file)).convert("RGB"))
    return False


@settings(max_examples=30)
@example(file=A)
@example(file=A[:-40])
@given(file=damaged(A))
def test_a_damaged_file_is_refused_as_that_image_and_a_whole_one_is_read(server, file):
    expected = server.call("/tokenize", messages=[user(A, A)])
    response = server.http.post("/tokenize", json={"messages": [user(A, file)]})
    if file == A or response.status_code == 200:  # some bytes of a file do not matter
        assert response.json() == expected and pillow_reads(file)
    else:
        assert re.match("image 2: .*(decoded|known image format|empty|pixels)", refusal(response))


@settings(max_examples=60)
@example(url=data_uri(A))
@given(url=data_uris(A) | JSON)
def test_a_data_uri_gives_its_images_tokens_or_is_refused_as_that_image(server, url):
    expected = server.call("/tokenize", messages=at(data_uri(A)))
    response = server.http.post("/tokenize", **as_json({"messages": at(url)}))
    is_sound = str(url).startswith("data:") and url.endswith(data_uri(A).partition(";")[2])
    if is_sound or response.status_code == 200:
        assert response.json() == expected and url.startswith("data:")
    else:
        assert re.match("image 1(: | has no url)", refusal(response))


@pytest.fixture(scope="module")
def rendered(server):
    """A generate request with one image, and its answer."""
    request = server.call(RENDER, messages=[user(A)], **GREEDY | {"max_tokens": 2})
    return request, server.call(GENERATE, **request)


def generate_with(server, request, **features):
    return server.http.post(GENERATE, **as_json(with_features(request, **features)))


def assert_generates(response, expected):
    assert response.status_code == 200, response.text
    assert_same(response.json(), expected)


@settings(max_examples=15)
@example(key="any")
@given(key=st.text(min_size=1))
def test_tensors_are_answered_whatever_their_hash_and_an_unknown_key_alone_is_not(
    server, rendered, key
):
    (request, expected), hashes = rendered, {"image": [key]}
    assert_generates(generate_with(server, request, mm_hashes=hashes), expected)
    alone = generate_with(server, request, mm_hashes=hashes, kwargs_data=None)
    assert "image 1: " in refusal(alone)
    assert alone.json()["error"]["param"] == "features.kwargs_data"


@settings(max_examples=30)
@example(shift=0, growth=0, mask=None)
@example(shift=0, growth=0, mask=[True] * 6)
@given(
    shift=st.integers(-6, 6),
    growth=st.integers(-6, 3),
    mask=st.none() | st.lists(st.booleans(), max_size=9),
)
def test_a_span_is_answered_only_if_it_is_the_images(server, rendered, shift, growth, mask):
    request, expected = rendered
    (own,) = request["features"]["mm_placeholders"]["image"]
    place = {"offset": own["offset"] + shift, "length": own["length"] + growth, "is_embed": mask}
    response = generate_with(server, request, mm_placeholders={"image": [place]})
    if (shift, growth) == (0, 0) and mask in (None, [True] * own["length"]):
        assert_generates(response, expected)
    else:
        assert re.search("span|is_embed|placeholder", refusal(response))


@settings(max_examples=40)
@given(data=st.data())
def test_damaged_tensors_are_refused_by_name_unless_only_their_values_changed(
    server, rendered, data
):
    request, expected = rendered
    own = request["features"]["kwargs_data"]
    files = damaged(base64.b64decode(own["image"][0]))
    texts = files.map(lambda file: base64.b64encode(file).decode()) | st.text()
    tensors = data.draw(texts.map(lambda text: {"image": [text]}) | JSON)
    response = generate_with(server, request, kwargs_data=tensors)
    if tensors == own:
        assert_generates(response, expected)
    elif response.status_code == 200:
        assert outcome(response.json())[0] == request["token_ids"]
    else:
        assert re.search("^image 1: |kwargs_data", refusal(response))


FIELDS = {
    "tokens": st.lists(st.integers(-1, 2**65)) | JSON,
    "data": damaged(A) | data_uris(A) | JSON,
    # Never a URL: nothing here may be dialled.
    "location": st.sampled_from(
        ["", "/", "/\0", "file:", "file://[", "s3://b/k", "a.png", None, 5]
    ),
    "format": JSON,
    "expected_tokens": JSON,
}
KINDS = {"encoded_text": "tokens", "image": "data", "image_asset_pointer": "location"}
CHUNK = st.one_of(
    st.fixed_dictionaries(
        {"type": st.just(kind), field: FIELDS[field]},
        optional={} if field == "tokens" else {n: FIELDS[n] for n in ("format", "expected_tokens")},
    )
    for kind, field in KINDS.items()
)


def span_length(chunk):
    """How many tokens a chunk must render to, or `None` unless it is plainly sound."""
    match chunk:
        case {"type": "encoded_text", "tokens": [*tokens]}:
            return len(tokens) if all(type(t) is int and 0 <= t < 1000 for t in tokens) else None
        case {"type": "image", "data": data} if data in (A, data_uri(A)) and len(chunk) == 2:
            return 6


@settings(max_examples=200)
@example(chunks=[{"type": "encoded_text", "tokens": [5, 6]}, {"type": "image", "data": A}])
@example(chunks=[{"type": "image", "data": data_uri(A)}, {"type": "image", "data": A}])
@given(chunks=st.lists(CHUNK, max_size=2) | JSON)
def test_sound_chunks_render_and_a_refusal_names_the_chunk_or_its_fault(pool, chunks):
    lengths = [*map(span_length, chunks)] if isinstance(chunks, list) else [None]
    try:
        rendered = pool.render(chunks)
    except BadRequestError as error:
        assert None in lengths
        assert re.match(r"chunks[.:]|image [12]: |Token id \d+ is out of vocabulary", str(error))
        return
    token_ids, spans = [], []
    for chunk in chunks:
        if chunk["type"] == "encoded_text":
            token_ids += map(int, chunk["tokens"])
        else:
            spans.append((len(token_ids), 6))
            token_ids += pool.render([{"type": "image", "data": A}]).prompt_ids
    assert rendered.prompt_ids == token_ids
    assert [(each.offset, each.length) for each in rendered.placeholders] == spans
