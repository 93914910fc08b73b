"""Chat over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.end_to_end.smolvlm.conftest import CHUNK, TILES, WIDE
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    data_uri,
    outcome,
    picture,
    user,
)
from tests.support.servers import SMOLVLM, wait_until
from tests.support.tiles import assert_tiles_are_reused

pytestmark = pytest.mark.slow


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


@pytest.mark.extended
def test_the_compiled_tower_equals_stock_on_tiles(server, stock, compiled):
    messages, before = [user(picture(4, WIDE), "What is this?")], server.stats()["encoders"][0]
    assert_same(server.chat(messages, **GREEDY), stock(messages))
    after = server.stats()["encoders"][0]
    assert after["graph_runs"] > before["graph_runs"]
    assert after["eager_runs"] == before["eager_runs"]


@pytest.mark.extended
def test_a_changed_image_encodes_only_its_changed_tiles_and_equal_tiles_once(server, stock):
    def rows_encoded():
        return server.stats()["router"]["rows_encoded"]

    assert_tiles_are_reused(server.chat, stock, rows_encoded, picture(1, WIDE), 64)


def test_a_swapped_tiled_image_fails_the_same_check(server, stock):
    swapped = [user(picture(2, WIDE), "What is this?")]
    assert_same_check_fails(server.chat(swapped, **GREEDY), stock(TILES))


@pytest.mark.extended
def test_a_preempted_request_equals_stock(server, stock):
    # Each fits in 7 of the 14 free blocks, and then outgrows them.
    prompts = [[user(picture(seed, WIDE), "What is this?")] for seed in (1, 2)]
    params = GREEDY | {"max_tokens": 40}
    for prompt in prompts:  # or one could be answered while the other's image is encoded
        server.chat(prompt, max_tokens=1)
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
    assert len(chunks) >= 2  # the role, and then the tokens, which a busy server joins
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
        ([picture(1, WIDE), " word" * 300], r"exceeds model's maximum context length \(384"),
        ([VIDEO], "takes no video, only image"),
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


@pytest.mark.extended
def test_a_client_that_leaves_frees_the_encoder(server):
    images = [data_uri(picture(seed, WIDE)) for seed in range(50, 56)]  # each fills a batch
    before = server.stats()["images_encoded"]
    with server.unanswered("/v1/encode", images=images):
        wait_until(lambda: server.stats()["router"]["queued_cost"])
    wait_until(lambda: server.stats()["router"]["encoding"] == 0)
    assert server.stats()["images_encoded"] - before < 6


def test_a_client_that_leaves_before_a_whole_answer_frees_the_engine(server):
    before = server.stats()["engines"][0]["tokens"]
    with server.unanswered("/v1/completions", prompt="Hi", max_tokens=370, ignore_eos=True):
        wait_until(lambda: server.stats()["engines"][0]["running"])
    wait_until(lambda: server.stats()["engines"][0]["running"] == 0)
    assert server.stats()["engines"][0]["tokens"] - before < 150
