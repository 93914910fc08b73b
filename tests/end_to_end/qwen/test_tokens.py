"""Render and generate, between this pool, stock vLLM and a server that only renders."""

import base64
import runpy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load
from transformers import AutoProcessor
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import (
    decode_mm_kwargs_item,
    encode_mm_kwargs_item,
)

from raypool import BadRequestError, Pool, RaypoolError, load_image
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    data_uri,
    outcome,
    picture,
    user,
)
from tests.support.routes import MESSAGES, body_for, gist
from tests.support.servers import KEY, ROOT
from tests.support.wire import (
    EIGHT,
    GENERATE,
    RENDER,
    as_chat,
    events,
    refusal,
    span_of,
    with_features,
)

pytestmark = pytest.mark.slow

A, B = picture(31, (224, 96)), picture(32, (224, 96))
TALL = picture(33, (64, 160))
BOTH = [user(A, "and", TALL, "differ how?")]


def generate(server, rendered):
    return as_chat(server.call(GENERATE, **rendered), rendered["token_ids"])


def text(*tokens):
    return {"type": "encoded_text", "tokens": [*tokens]}


def image(file, **fields):
    return {"type": "image", "data": file, "format": "png", **fields}


def test_render_equals_stocks_and_each_generates_from_the_others(server, stock_qwen):
    ours, theirs = (s.call(RENDER, messages=BOTH, **GREEDY) for s in (server, stock_qwen))
    for field in ("token_ids", "sampling_params"):
        assert ours[field] == theirs[field]
    assert ours["features"]["mm_placeholders"] == theirs["features"]["mm_placeholders"]
    for field in ("kwargs_data", "mm_metadata"):
        items = (
            [*map(decode_mm_kwargs_item, r["features"][field]["image"])] for r in (ours, theirs)
        )
        assert next(items) == next(items)

    expected = stock_qwen.chat(BOTH, **GREEDY)
    for generator, rendered in ((server, ours), (server, theirs), (stock_qwen, ours)):
        assert_same(generate(generator, rendered), expected)


def test_a_stream_derenders_to_the_chat_routes_answer(server):
    request = {"messages": BOTH, **EIGHT, "chat_template_kwargs": {"enable_thinking": False}}
    expected, rendered = server.chat(**request), server.call(RENDER, **request)
    derender = {"chat_request": request, "prompt_token_ids": rendered["token_ids"]}

    generated = server.call(GENERATE, **rendered)
    whole = server.call("/v1/chat/completions/derender", generate_response=generated, **derender)
    assert whole["choices"][0]["message"] == expected["choices"][0]["message"]
    assert whole["usage"]["total_tokens"] == expected["usage"]["total_tokens"]

    content, state = "", None
    for chunk in events(server.http.post(GENERATE, json=rendered | {"stream": True})):
        step = server.call(
            "/v1/chat/completions/derender",
            **derender | {"stream": True, "generate_chunk": chunk, "stream_state": state},
        )
        content += step["chunk"]["choices"][0]["delta"].get("content") or ""
        state = step["stream_state"]
    assert content == expected["choices"][0]["message"]["content"]


def test_a_key_is_enough_while_it_is_cached_and_then_the_client_is_told_to_resend(server):
    messages = [user(A, "What is this?")]
    rendered = server.call(RENDER, messages=messages, **GREEDY)
    bare, expected = with_features(rendered, kwargs_data=None), server.chat(messages, **GREEDY)
    assert_same(generate(server, bare), expected)

    server.call("/v1/pool/reset_cache")
    for stream in (False, True):
        response = server.http.post(GENERATE, json=bare | {"stream": stream})
        assert "image 1: its key is not in the cache; resend" in refusal(response)
    assert_same(generate(server, rendered), expected)
    assert_same(generate(server, bare), expected)


@pytest.mark.parametrize("renderer", ["server", "stock_qwen"])
def test_tensors_sent_under_another_images_key_answer_for_themselves(
    server, stock_qwen, renderer, request
):
    ask_a, ask_b = ([user(file, "What is this?")] for file in (A, B))
    keys = server.call(RENDER, messages=ask_a)["features"]["mm_hashes"]
    b = request.getfixturevalue(renderer).call(RENDER, messages=ask_b, **GREEDY)
    server.call("/v1/pool/reset_cache")

    answer = generate(server, with_features(b, mm_hashes=keys))

    assert_same(answer, stock_qwen.remembered(ask_b, **GREEDY))
    bare = with_features(b, mm_hashes=keys, kwargs_data=None)
    assert "resend" in refusal(server.http.post(GENERATE, json=bare))
    assert_same(server.chat(ask_a, **GREEDY), stock_qwen.remembered(ask_a, **GREEDY))
    assert_same_check_fails(answer, stock_qwen.remembered(ask_a, **GREEDY))


def test_eight_rounds_of_a_trainer_cause_one_preprocess_and_one_encode(server, stock_qwen):
    file, before = picture(34, (160, 128)), server.stats()
    sampling = {"n": 2, "temperature": 1, "max_tokens": 4, "logprobs": 1, "prompt_logprobs": 1}
    for round in range(8):
        rendered = server.call(RENDER, messages=[user(file)])
        span, head = span_of(rendered), [*range(100, 103 + round)]
        features = {name: rendered["features"][name] for name in ("mm_hashes", "kwargs_data")}
        features["mm_placeholders"] = {"image": [{"offset": len(head), "length": len(span)}]}
        request = {"token_ids": [*head, *span, 200, 201], "features": features}
        request["sampling_params"] = sampling | {"seed": round}

        ours, theirs = (s.call(GENERATE, **request) for s in (server, stock_qwen))

        assert len(ours["choices"]) == 2
        for choice, expected in zip(ours["choices"], theirs["choices"], strict=True):
            assert_same(
                {"prompt_token_ids": head, "choices": [choice]},
                {"prompt_token_ids": head, "choices": [expected]},
            )
        assert len(ours["prompt_logprobs"]) == len(request["token_ids"])
        last, expected = (answer["prompt_logprobs"][-1]["201"] for answer in (ours, theirs))
        assert last["logprob"] == pytest.approx(expected["logprob"], abs=1e-3)
    after = server.stats()
    assert [after[n] - before[n] for n in ("images_decoded", "images_encoded")] == [1, 1]


def test_token_ids_with_raw_images_are_expanded_exactly_once(server, qwen):
    expected, rendered = server.chat(BOTH, **GREEDY), server.call(RENDER, messages=BOTH, **GREEDY)
    expanded, pad = rendered["token_ids"], span_of(rendered)[0]
    markers = [
        t for t, before in zip(expanded, [0, *expanded], strict=False) if {t, before} != {pad}
    ]
    parts = [{"type": "image_url", "url": data_uri(file)} for file in (A, TALL)]
    request = rendered | {"features": None, "content_parts": parts}
    for token_ids in (markers, expanded):
        assert_same(server.call(GENERATE, **request | {"token_ids": token_ids}), expected)
    at = expanded.index(pad)
    for token_ids in (expanded[:at] + expanded[at + 1 :], expanded[: at + 1] + expanded[at:]):
        response = server.http.post(GENERATE, json=request | {"token_ids": token_ids})
        assert "or its whole span, of [21, 10] tokens" in refusal(response)


def test_a_span_at_the_wrong_offset_is_a_400(server):
    rendered = server.call(RENDER, messages=[user(A)])
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    moved = with_features(rendered, mm_placeholders={"image": [place | {"offset": 1}]})
    for request in (moved, with_features(moved, kwargs_data=None)):
        assert "it has 21 embedding tokens, but its span has" in refusal(
            server.http.post(GENERATE, json=request)
        )


def altered(item, **tensors):
    return type(item)(item | {n: replace(item[n], data=data) for n, data in tensors.items()})


BAD_TENSORS = {
    "two frames": (
        lambda item: altered(item, image_grid_thw=torch.tensor([3, 2, 14])),
        "no grid of one image",
    ),
    "fewer patches": (
        lambda item: altered(item, pixel_values=item["pixel_values"].data[:8]),
        "contradict each other",
    ),
    "narrow patches": (
        lambda item: altered(item, pixel_values=item["pixel_values"].data[:, :8].clone()),
        "pixel_values: expected torch.uint8[n, 1536], got torch.uint8[84, 8]",
    ),
    "a smaller image": (
        lambda item: altered(
            item,
            pixel_values=item["pixel_values"].data[:16],
            image_grid_thw=torch.tensor([1, 4, 4]),
        ),
        "it has 4 embedding tokens, but its span has places for 21",
    ),
    "no pixels": (lambda item: type(item)(image_grid_thw=item["image_grid_thw"]), "expected the"),
}


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_bad_tensors_are_a_400_and_the_pool_lives(server, case):
    change, cause = BAD_TENSORS[case]
    rendered = server.call(RENDER, messages=[user(A)], **GREEDY)
    item = change(decode_mm_kwargs_item(rendered["features"]["kwargs_data"]["image"][0]))
    request = with_features(rendered, kwargs_data={"image": [encode_mm_kwargs_item(item)]})
    assert cause in refusal(server.http.post(GENERATE, json=request))
    generate(server, rendered)


@pytest.mark.extended
def test_bad_tensors_do_not_turn_the_compiled_tower_off(server, compiled):
    for case in BAD_TENSORS:
        test_bad_tensors_are_a_400_and_the_pool_lives(server, case)
    assert all(encoder["graphs"] == "ready" for encoder in server.stats()["encoders"])


def test_chunks_render_to_the_processors_tensors_and_generate_as_chat_does(pool, qwen, folder):
    expected = pool.chat(BOTH, **GREEDY, prompt_logprobs=0)
    prompt, tokens, logprobs = outcome(expected)
    first = prompt.index(pad := max(prompt, key=prompt.count))
    second = prompt.index(pad, first + 21)
    (path := folder / "allowed" / "tall.png").write_bytes(TALL)
    chunks = [
        text(*prompt[:first]),
        image(base64.b64encode(A).decode(), expected_tokens=21),
        text(*prompt[first + 21 : second]),
        {"type": "image_asset_pointer", "location": str(path), "format": "png"},
        text(*prompt[second + 10 :]),
    ]

    rendered = pool.render(chunks)
    assert rendered.prompt_ids == prompt
    assert [(p.offset, p.length, p.mask) for p in rendered.placeholders] == [
        (first, 21, [True] * 21),
        (second, 10, [True] * 10),
    ]
    processor = AutoProcessor.from_pretrained(qwen).image_processor
    own = processor([load_image(A), load_image(TALL)], return_tensors="pt")
    torch.testing.assert_close(rendered.pixel_values, own["pixel_values"])
    assert torch.equal(rendered.image_grid_thw, own["image_grid_thw"])

    generated = pool.generate(chunks, **EIGHT, prompt_logprobs=0)
    (sample,) = generated.samples
    assert (sample.token_ids, sample.finish_reason) == (tokens, "length")
    assert sample.logprobs == pytest.approx(logprobs, abs=1e-3)
    assert generated.prompt_logprobs[0] is None
    last = expected.prompt_logprobs[-1][prompt[-1]].logprob
    assert generated.prompt_logprobs[-1] == pytest.approx(last, abs=1e-3)
    swapped = pool.generate([chunks[0], image(B), *chunks[2:]], **EIGHT).samples[0]
    assert swapped.logprobs != pytest.approx(logprobs, abs=1e-3)
    assert len(pool.generate(chunks, n=3, max_tokens=2, logprobs=2).samples) == 3


def test_a_wrong_expected_tokens_names_the_image_and_both_counts(pool):
    chunks = [text(5), image(A), text(6), image(TALL, expected_tokens=12)]
    for method in (pool.render, pool.generate):
        with pytest.raises(BadRequestError, match=r"image 2: expected_tokens is 12, but .* has 10"):
            method(chunks)
    with pytest.raises(BadRequestError, match=r"temprature is not .*did you mean 'temperature'"):
        pool.generate([text(5)], temprature=0)


def test_rendering_text_touches_no_actor(pool, monkeypatch):
    monkeypatch.setattr("raypool.runtime.channel.Channel.call", None)
    monkeypatch.setattr("raypool.frontend.engines.Engines._run", None)
    rendered = pool.render([text(1, 2), text(3)])
    assert (rendered.prompt_ids, rendered.placeholders, rendered.tensors) == ([1, 2, 3], [], {})
    with pytest.raises(TypeError, match="not callable"):
        pool.render([image(A)])


def test_encode_gives_keys_layouts_and_rows_and_warms_the_cache(server, pool):
    files = [picture(35, (96, 64)), picture(36, (64, 128))]
    data = server.call("/v1/encode", images=[*map(data_uri, files * 2)], return_rows=True)["data"]
    assert [entry["source"] for entry in data] == ["miss"] * 4 and data[:2] == data[2:]
    assert [entry["layout"]["grid"] for entry in data[:2]] == [[1, 4, 6], [1, 8, 4]]
    for entry, own in zip(data, pool.encode(files, return_rows=True), strict=False):
        (rows,) = load(base64.b64decode(entry["rows"])).values()
        assert rows.shape == (entry["layout"]["cost"], 3 * 128)
        assert (own.key, own.source) == (entry["key"], "hit") and torch.equal(own.rows, rows)

    assert pool.chat([user(*files)], max_tokens=1).trace.sources == ["hit", "hit"]
    keys = server.call(RENDER, messages=[user(*files)], mm_payload="none")["features"]["mm_hashes"]
    assert keys == {"image": [entry["key"] for entry in data[:2]]}
    assert "rows" not in server.call("/v1/encode", images=[data_uri(A)])["data"][0]


@pytest.mark.extended
async def test_a_pool_without_engines_or_encoders_renders_for_another(server, qwen, connect):
    config = {
        "model": qwen,
        "name": "render",
        "engine": {"replicas": 0},
        "encoder": {"replicas": 0},
    }
    with Pool(config) as renderer:
        http = await connect("render")
        assert renderer.stats()["engines"] == renderer.stats()["encoders"] == []
        assert (await http.get("/health")).status_code == 200
        messages = [user(picture(37, (128, 96)), "What is this?")]
        rendered = (await http.post(RENDER, json={"messages": messages, **GREEDY})).json()
        assert "engine.replicas is 0" in refusal(await http.post(GENERATE, json=rendered), 501)
        count = f"{MESSAGES}/count_tokens"
        assert gist(await http.post(count, json=body_for(count, A, model=qwen)))[0] > 12
        with pytest.raises(RaypoolError, match=r"encoder\.replicas is 0"):
            renderer.encode(A)

    answer = server.call(GENERATE, **rendered)
    assert_same(answer, server.chat(messages, **GREEDY))
    # The answer tells the key under which this pool holds tensors that it did not render.
    bare = with_features(rendered, kwargs_data=None, mm_hashes=answer["mm_hashes"])
    assert_same(server.call(GENERATE, **bare), answer)


@pytest.mark.parametrize("example", ["openai_client", "token_in_token_out"])
def test_the_examples(server, example, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", server.url])
    monkeypatch.setenv("RAYPOOL_API_KEY", KEY)
    runpy.run_path(ROOT / "examples" / f"{example}.py")
    assert "tokens" in capsys.readouterr().out.splitlines()[-1]
