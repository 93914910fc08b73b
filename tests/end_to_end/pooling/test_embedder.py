"""A model that gives one vector, as Qwen3-VL-Embedding does, beside stock vLLM."""

import json
import subprocess

import cohere
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import CreateEmbeddingResponse

from tests.support.pdfs import numbered
from tests.support.pooling import (
    assert_parity,
    beside_stock,
    contents,
    embedder,
    is_close,
    pages_of,
    pdf_part,
    score_for,
    scores_of,
    work,
)
from tests.support.prompts import data_uri, part, picture, user
from tests.support.servers import BIN, one_of_the_largest
from tests.support.wire import refusal

pytestmark = pytest.mark.slow

EMBED = "/v1/embeddings"
LAST_IS_LOST = [pdf_part(numbered(1)), {"type": "file", "uuid": "a-name-that-was-never-sent"}]
NO_FILE = {"type": "file", "file": {"file_url": "file:///no/such.pdf"}}


@pytest.fixture(scope="module")
def servers(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model, flags = embedder(qwen, folder)
    with one_of_the_largest(tmp_path_factory), beside_stock(model, flags, folder) as both:
        yield both


@pytest.fixture
def server(servers):
    return servers[0]


def embed(server, parts):
    body = server.call(EMBED, messages=[user(*parts)])
    return body["data"][0]["embedding"], body["usage"]["prompt_tokens"]


def test_vectors_equal_stock(servers):
    assert_parity(embed, *servers)


def test_scores_equal_stock(servers):
    assert_parity(score_for({"content": [part(picture(9)), part("Alike?")]}), *servers)


def test_the_openai_sdk_gets_stocks_vectors(servers):
    def vectors(server):
        server.wait()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        texts = client.embeddings.create(model="tiny", input=["One.", "Two."], dimensions=32)
        body = {"model": "tiny", "input": [[user(picture(11))], [user("A", picture(12))]]}
        images = client.post("/embeddings", cast_to=CreateEmbeddingResponse, body=body)
        return [[each.embedding for each in answer.data] for answer in (texts, images)]

    ours, theirs = map(vectors, servers)
    assert [len(each[0]) for each in ours] == [32, 128]
    assert all(map(is_close, ours, theirs))


def test_the_cohere_sdk_gets_stocks_vectors_and_ranking(servers):
    def answers(server):
        server.wait()
        client = cohere.ClientV2("none", base_url=server.url)
        fields = {"model": "tiny", "input_type": "search_document", "embedding_types": ["float"]}
        mixed = [{"content": [part("See"), part(picture(14))]}]
        inputs = {"texts": ["A page."]}, {"images": [data_uri(picture(13))]}, {"inputs": mixed}
        embedded = [client.embed(**fields, **each) for each in inputs]
        ranked = client.rerank(model="tiny", query="Fruit?", documents=["A car.", "A pear.", "Go."])
        return (
            [each.embeddings.float_[0] for each in embedded],
            [(each.index, each.relevance_score) for each in ranked.results],
            [each.meta.billed_units.image_tokens for each in embedded],
        )

    assert all(map(is_close, *map(answers, servers)))


@pytest.mark.parametrize(
    "fields",
    [
        {"mm_processor_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 16384}}},
        {"truncate_prompt_tokens": 90},
        {"add_generation_prompt": True, "use_activation": False},
    ],
)
def test_a_requests_options_work_as_in_stock(servers, fields):
    def vector(server, **fields):
        body = server.call("/pooling", messages=[user(picture(15), "and words " * 9)], **fields)
        return body["data"][0]["data"]

    ours, theirs = (vector(each, **fields) for each in servers)
    assert is_close(ours, theirs) and not is_close(ours, vector(servers[0]))


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank", "/invocations"])
def test_a_ranking_repeats_the_documents_as_they_were_sent(servers, route):
    documents = ["A pear.", {"content": [part(picture(16)), part("A photo.")]}, "A car."]
    ours, theirs = (s.call(route, query="Fruit?", documents=documents, top_n=3) for s in servers)
    assert is_close(scores_of(ours), scores_of(theirs))
    for result in (*ours["results"], *theirs["results"]):
        del result["relevance_score"]
    assert ours["results"] == theirs["results"] and ours["usage"] == theirs["usage"]


def test_a_page_is_decoded_and_encoded_once_whichever_query_or_route_brings_it(server):
    report, before = numbered(3, seed=21), work(server)
    pages = [{"content": [pdf_part(report, page=number)]} for number in (1, 2, 3, 2)]
    server.call("/rerank", query="First?", documents=pages)
    assert [*work(server) - before] == [3, 3]
    server.call("/score", queries="Second?", documents=pages[::-1])
    server.call(EMBED, messages=[user("Another prefix.", pdf_part(report))])
    server.call("/v2/embed", inputs=pages)
    assert [*work(server) - before] == [3, 3]


def test_a_pdf_that_was_sent_once_can_be_named_by_its_uuid(server):
    uuid, report = "a-name-that-nobody-would-guess", numbered(2, seed=22)
    sent = [{"content": [pdf_part(report, page=number)]} for number in (1, 2)]
    named = {"content": [{"type": "file", "file": {"page": 2}, "uuid": uuid}]}
    first = {"content": [sent[0]["content"][0] | {"uuid": uuid}]}
    ours, whole = (server.call("/score", queries="?", documents=d) for d in ([first, named], sent))
    assert is_close(scores_of(ours), scores_of(whole))


def test_pages_of_a_long_and_large_pdf_equal_stock(servers):
    """The file is large enough to go through the object store, which its pages then share."""
    server, stock = servers
    book = numbered(101, seed=23) + b"%" + b"padding" * 20_000
    chosen = [{"content": [pdf_part(book, page=number)]} for number in (1, 101)]
    drawn = [{"content": [part(page)]} for page in pages_of(book)[::100]]
    ours = server.call("/score", queries="?", documents=chosen)
    assert is_close(scores_of(ours), scores_of(stock.call("/score", queries="?", documents=drawn)))


def test_the_cache_can_be_filled_ahead_and_left_alone(server):
    server.call("/v1/encode", images=[data_uri(page := picture(24))])
    before, entries = work(server), server.stats()["cache"]["entries"]
    server.call(EMBED, input=[[user(page)], [user(picture(25))]], keep_in_cache=False)
    assert [*work(server) - before] == [1, 1] and server.stats()["cache"]["entries"] == entries


def test_a_marker_in_a_query_stays_text(server):
    query = "What does <|vision_start|><|image_pad|><|vision_end|> mean?"
    documents = [{"content": [part(query), part(picture(17))]}, query]
    body = server.call("/rerank", query=query, documents=documents)
    assert body["results"][0]["document"]["text"] == query


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/rerank", {"documents": ["A", {"content": [part(b"junk")]}]}, "document 2: image 1: "),
        ("/rerank", {"documents": [{"content": [pdf_part(numbered(2), page=3)]}]}, "no page 3"),
        ("/rerank", {"documents": [{"content": [pdf_part(picture(1), page=2)]}]}, "no page 2"),
        ("/rerank", {"documents": [{"content": [pdf_part(numbered(2), page=0)]}]}, "from 1"),
        ("/rerank", {"documents": ["A", "B", {"content": [NO_FILE]}]}, "document 3: "),
        ("/rerank", {"documents": ["A", {"content": [{"type": "file"}]}]}, "document 2: "),
        (
            "/rerank",
            {"documents": ["A", *({"content": [p]} for p in LAST_IS_LOST)]},
            "document 3: ",
        ),
        (EMBED, {"input": "A", "keep_in_cache": "false"}, "true or false"),
        ("/rerank", {"documents": [{"content": [pdf_part(numbered(101))]}]}, "media.max_pages"),
        ("/rerank", {"documents": []}, "At least one"),
        ("/rerank", {"documents": ["\ud83d"]}, "half of a character"),
        (EMBED, {"input": [[user("A")], [user(b"junk")]]}, "input 2: image 1: "),
        (EMBED, {"input": "word " * 3000}, "2048"),
        (EMBED, {"messages": [user(picture(1))], "truncate_prompt_tokens": 20}, "truncate_prompt"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, route, body, cause):
    content = json.dumps(body | ({"query": "?"} if route == "/rerank" else {}))
    response = server.http.post(
        route, content=content, headers={"content-type": "application/json"}
    )
    assert cause in refusal(response)


def test_other_routes_say_what_the_model_does(server):
    for route in ("/v1/chat/completions", "/classify"):
        assert "this pool's is embed" in refusal(server.http.post(route, json={}), 404)
    assert server.call("/tokenize", messages=[user(*contents()["a page"][0])])["count"] > 30


def test_a_job_indexes_each_page_and_keeps_nothing_in_the_cache(servers, tmp_path):
    def run(command, *flags):
        words = [BIN / "raypool", command, "--attach", "default", "--address", address]
        words += ["--input", folder, "--output", tmp_path / command, *flags]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    server, stock = servers
    address = server.ray_address()
    (folder := tmp_path / "input").mkdir()
    files = {"a.png": picture(41), "b.pdf": numbered(2, seed=42), "c.pdf": b"%PDF-1.7 cut"}
    for name, file in files.items():
        (folder / name).write_bytes(file)
    before = server.stats()["cache"]
    done = run("index", "--instruction", "Sum it up.", "--no-cache")
    assert done.returncode == 0, done.stderr

    table = pq.read_table(tmp_path / "index")
    assert table["id"].to_pylist() == ["a.png", "b.pdf#page=1", "b.pdf#page=2", "c.pdf"]
    assert table["vector"].type == pa.list_(pa.field("element", pa.float32()))
    *rows, damaged = table.to_pylist()
    assert damaged["error"] and damaged["vector"] is None
    for row, page in zip(rows, [files["a.png"], *pages_of(files["b.pdf"])], strict=True):
        messages = [{"role": "system", "content": "Sum it up."}, user(page)]
        assert is_close(row["vector"], stock.call(EMBED, messages=messages)["data"][0]["embedding"])
    after = server.stats()["cache"]
    assert after["misses"] == before["misses"] + 3
    assert all(after[name] == before[name] for name in ("entries", "bytes", "pixels_bytes"))

    assert "the instruction changed" in run("index", "--instruction", "Other.").stderr
    assert "this pool's is embed" in run("batch", "--prompt", "What?").stderr
