"""A client's rows on a stock text-only model, through HTTP."""

import base64
import json
import pickle
import runpy

import pytest
import torch
import yaml
from hypothesis import given, settings
from transformers import AutoModel, AutoTokenizer

from raypool import embeddings_to_uri
from raypool.media.embeddings import embeddings_file
from tests.support.prompts import GREEDY, outcome, picture, user
from tests.support.servers import ROOT, TEXT_MODEL, raypool_serve
from tests.support.strategies import data_uris
from tests.support.wire import GENERATE, RENDER

pytestmark = [pytest.mark.slow, pytest.mark.extended]

WIDTH = 576
JSON_TYPE = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = yaml.safe_load((ROOT / "configs" / "client-embeddings.yaml").read_text())
    assert config == {"model": TEXT_MODEL, "encoder": {"backend": "embeddings"}}
    with raypool_serve(config, tmp_path_factory.mktemp("embeddings")) as server:
        yield server


@pytest.fixture(scope="module")
def rows_of():
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    table = AutoModel.from_pretrained(TEXT_MODEL, dtype="bfloat16").get_input_embeddings().weight
    return lambda phrase: table[tokenizer.encode(phrase)]


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def rows_part(rows):
    return url_part(embeddings_to_uri(rows))


def assert_as_typed(answer, typed):
    (prompt, tokens, logprobs), expected = outcome(answer), outcome(typed)
    assert (len(prompt), tokens) == (len(expected[0]), expected[1])
    assert logprobs == pytest.approx(expected[2], abs=1e-3)


def test_the_rows_of_a_phrase_give_the_tokens_of_typing_it(server, rows_of):
    answers = []
    for phrase in (" the capital of France", " the largest planet"):
        answer = server.chat([user("What is", rows_part(rows_of(phrase)), "?")], **GREEDY)
        assert_as_typed(answer, server.chat([user(f"What is{phrase}?")], **GREEDY))
        answers.append(outcome(answer))
    assert answers[0][1] != answers[1][1]


def test_equal_prompts_with_other_rows_get_other_answers(server, rows_of):
    france, japan = (
        outcome(server.chat([user("The capital of", rows_part(rows_of(name)))], **GREEDY))
        for name in (" France", " Japan")
    )
    assert france[0] == japan[0] and france[1] != japan[1]


def test_each_image_expands_in_its_own_place_and_turn(server, rows_of):
    a, b, reply = "Name a red fruit", " and a vegetable", {"role": "assistant", "content": "No."}
    sent = [user(rows_part(rows_of(a)), rows_part(rows_of(b))), reply, user(rows_part(rows_of(a)))]
    typed = [user(a + b), reply, user(a)]
    assert_as_typed(server.chat(sent, **GREEDY), server.chat(typed, **GREEDY))


def test_an_image_embeds_part_is_the_same_image(server, rows_of):
    uri = embeddings_to_uri(rows_of("Count to five."))
    first = server.chat([user(url_part(uri))], **GREEDY)
    encoded = server.stats()["images_encoded"]
    for value in (uri, {"url": uri}, uri.partition(",")[2]):
        part = {"type": "image_embeds", "image_embeds": value}
        assert_as_typed(server.chat([user(part)], **GREEDY), first)
    assert server.stats()["images_encoded"] == encoded


def test_the_marker_and_the_image_token_stay_text(server, rows_of):
    text = "Is <|raypool_image|> or <|endoftext|> a"
    answer = server.chat([user(text, rows_part(rows_of(" word")))], **GREEDY)
    assert_as_typed(answer, server.chat([user(text + " word")], **GREEDY))


PICKLE = "data:;base64," + base64.b64encode(pickle.dumps(torch.ones(2, WIDTH))).decode()
BAD = {
    "narrow": (rows_part(torch.ones(2, 575)), "[rows, 576] with at least one row, got [2, 575]"),
    "wide": (rows_part(torch.ones(2, 577)), "[rows, 576] with at least one row, got [2, 577]"),
    "rank 1": (rows_part(torch.ones(WIDTH)), "[rows, 576] with at least one row, got [576]"),
    "rank 3": (rows_part(torch.ones(1, 2, WIDTH)), "at least one row, got [1, 2, 576]"),
    "empty": (rows_part(torch.ones(0, WIDTH)), "at least one row, got [0, 576]"),
    "nan": (rows_part(torch.full((1, WIDTH), torch.nan)), "finite in float32, got 576 NaN"),
    "integers": (rows_part(torch.ones(1, WIDTH).long()), "floating point of 16 bits or more, got"),
    "too many": (rows_part(torch.ones(8200, WIDTH).half()), "maximum context length (8192)"),
    "pickle": (url_part(PICKLE), "expected embeddings in a safetensors file"),
    "image": (picture(1), "expected embeddings in a safetensors file"),
    "file URL": (url_part("file:///rows.safetensors"), "in a data: URI and fetches nothing"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_rows_are_a_400_and_the_engine_lives(server, case):
    part, cause = BAD[case]
    response = server.post([user(part)], stream=True)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    server.chat([user(rows_part(torch.zeros(1, WIDTH)))], max_tokens=1)


@settings(max_examples=100)
@given(url=data_uris(embeddings_file(torch.ones(1, WIDTH).half())))
def test_no_embeddings_are_a_500(server, url):
    body = json.dumps({"images": [url]})
    response = server.http.post("/v1/encode", content=body, headers=JSON_TYPE)
    assert response.status_code in (200, 400), response.text


def test_rows_render_and_generate_by_key_and_text_completes(server, rows_of):
    messages = [user("The capital of", rows_part(rows_of(" Peru")))]
    rendered = server.call(RENDER, messages=messages, **GREEDY)
    assert rendered["features"]["kwargs_data"] is None
    assert_as_typed(server.call(GENERATE, **rendered), server.chat(messages, **GREEDY))
    tokens = server.call("/tokenize", prompt="<|raypool_image|>")["tokens"]
    usage = server.call("/v1/completions", prompt="<|raypool_image|>", max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == len(tokens) > 1


def test_an_http_url_is_a_400(server):
    response = server.post([user(url_part(f"{server.url}/health"))])
    assert response.status_code == 400
    assert "image 1: this pool takes embeddings in a data: URI" in response.text


def test_the_example_script(server, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", f"{server.url}/v1"])
    runpy.run_path(ROOT / "examples" / "client_embeddings.py")
    france, japan = capsys.readouterr().out.splitlines()[-2:]
    assert "Paris" in france and "Tokyo" in japan
