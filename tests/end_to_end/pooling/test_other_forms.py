"""A reranker and a late-interaction model beside stock vLLM, over HTTP and from Python."""

import re
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

from raypool import BadRequestError, Client, Pool
from raypool.errors import UnsupportedError
from tests.support.jobs import job_runner
from tests.support.pooling import (
    assert_parity,
    beside_stock,
    is_close,
    late_interaction,
    reranker,
    score_for,
    scores_of,
    work,
)
from tests.support.prompts import part, picture, user
from tests.support.servers import BIN, stock_vllm

pytestmark = [pytest.mark.slow, pytest.mark.extended]

PAGES = [picture(seed) for seed in range(30, 34)]
DOCUMENTS = [{"content": [part(page)]} for page in PAGES]
WORDS = "Many words. " * 20


def pooled(server, parts):
    body = server.call("/pooling", messages=[user(*parts)])
    return body["data"][0]["data"], body["usage"]["prompt_tokens"]


def classified(server, parts):
    body = server.call("/classify", messages=[user(*parts)])
    return body["data"][0]["probs"], body["usage"]["prompt_tokens"]


def test_a_reranker_equals_stock_and_encodes_a_page_once_for_two_engines(qwen, tmp_path):
    config = {"engine": {"replicas": 2, "threads": 1}}
    with beside_stock(*reranker(qwen, tmp_path), tmp_path, **config) as (server, stock):
        assert_parity(score_for("Which page has the sum?"), server, stock)
        assert_parity(score_for({"content": [part(picture(9))]}), server, stock)
        assert_parity(classified, server, stock)

        before = work(server)
        for engine, fields in enumerate([{"instruction": "Be strict."}, {"query": "Another?"}]):
            body = {"query": "Shapes?", "documents": DOCUMENTS} | fields
            ours = server.call(f"/engines/{engine}/rerank", **body)
            assert is_close(scores_of(ours), scores_of(stock.call("/rerank", **body)))
        assert [*work(server) - before] == [len(PAGES)] * 2

        long = {"queries": "Which? " * 9, "documents": [{"content": [part(PAGES[0]), part(WORDS)]}]}
        whole = scores_of(server.call("/score", **long))
        for fields in ({"max_tokens_per_query": 4}, {"max_tokens_per_doc": 30}):
            ours, theirs = (scores_of(s.call("/score", **long, **fields)) for s in (server, stock))
            assert is_close(ours, theirs) and not is_close(ours, whole)

        pairs = {"text_1": ["A?", DOCUMENTS[0]], "text_2": [DOCUMENTS[1], "B."]}
        assert is_close(*(scores_of(each.call("/v1/score", **pairs)) for each in (server, stock)))


@pytest.mark.parametrize("side", ["encoders", "engines"])
def test_late_interaction_equals_stock(qwen, tmp_path, side):
    config = {"router": {"encode_on": side}}
    with beside_stock(*late_interaction(qwen, tmp_path), tmp_path, **config) as (server, stock):
        assert_parity(pooled, server, stock)
        assert_parity(score_for("Which page has the sum?"), server, stock)
        for fields in ({}, {"late_chunking_params": {"chunk_size": 16}}):
            ours, theirs = (
                s.call("/v1/embeddings", input=WORDS, **fields) for s in (server, stock)
            )
            assert is_close(ours["data"][0]["embedding"], theirs["data"][0]["embedding"])
        entries, body = server.stats()["cache"]["entries"], {"query": "?", "documents": DOCUMENTS}
        unkept = server.call("/rerank", **body, keep_in_cache=False)
        assert is_close(scores_of(unkept), scores_of(stock.call("/rerank", **body)))
        assert server.stats()["cache"]["entries"] == entries
        in_engines = server.stats()["router"]["images_encoded_in_engines"]
    assert bool(in_engines) == (side == "engines")


def test_a_pool_and_a_client_give_what_the_routes_give(qwen, tmp_path, monkeypatch):
    model, flags = late_interaction(qwen, tmp_path)
    config = {"model": model, "encoder": {"graphs": "off"}}
    (file := tmp_path / "page.png").write_bytes(PAGES[0])
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (file, *PAGES[1:])]
    with (
        stock_vllm(model, tmp_path, flags=flags) as stock,
        Pool(config) as pool,
        Client() as client,
    ):
        expected = stock.call("/rerank", query="Shapes?", documents=DOCUMENTS)
        vectors = [
            stock.call("/pooling", input="Shapes?")["data"][0]["data"],
            pooled(stock, [PAGES[0]])[0],
            pooled(stock, ["See", PAGES[1]])[0],
            pooled(stock, [PAGES[2]])[0],
        ]
        # With no room for its pixels, a request has its items prepared again for the engine.
        monkeypatch.setattr("raypool.frontend.path._HELD_PIXEL_BYTES", 0)
        for caller in (pool, client):
            results = caller.embed(["Shapes?", images[0], ["See", images[1]], [user(images[2])]])
            assert all(is_close(r.data, v) for r, v in zip(results, vectors, strict=True))
            assert results[1].data.dtype == np.float32 and len(results[1].trace.sources) == 1

            assert is_close(caller.score("Shapes?", images).scores, scores_of(expected))
            ranking = caller.rerank("Shapes?", images, top_n=2)
            assert ranking.indices == [each["index"] for each in expected["results"][:2]]
            assert ranking.prompt_tokens == expected["usage"]["prompt_tokens"]
            assert ranking.trace.sources == ["hit"] * len(PAGES)

            with pytest.raises(BadRequestError, match="did you mean 'top_n'"):
                caller.rerank("Shapes?", images, topn=2)
            with pytest.raises(BadRequestError, match="input 2: image 1: "):
                caller.embed(["Fine.", part(b"junk")])
            with pytest.raises(UnsupportedError, match="this pool's is token_embed"):
                caller.chat([user("Hello")])
            with pytest.raises(UnsupportedError, match="cannot classify"):
                caller.classify("Hello")


def test_a_job_stores_each_tokens_vector_and_resumes(qwen, tmp_path, monkeypatch):
    def index():
        misses = pool.stats()["cache"]["misses"]
        job_runner(monkeypatch)("index", folder, tmp_path / "index", "--no-cache")
        rows = pq.read_table(tmp_path / "index", filters=[("in_input", "=", True)]).to_pylist()
        assert [row["id"] for row in rows] == sorted(file.name for file in folder.iterdir())
        for row in rows:
            assert is_close(row["vector"], pooled(stock, [(folder / row["id"]).read_bytes()])[0])
        return pool.stats()["cache"]["misses"] - misses

    model, flags = late_interaction(qwen, tmp_path)
    (folder := tmp_path / "input").mkdir()
    with (
        stock_vllm(model, tmp_path, flags=flags) as stock,
        Pool({"model": model, "encoder": {"graphs": "off"}}) as pool,
    ):
        (folder / "a.png").write_bytes(PAGES[0])
        (folder / "b.png").write_bytes(PAGES[1])
        assert [index(), index()] == [2, 0]
        (folder / "b.png").write_bytes(PAGES[2])
        (folder / "c.png").write_bytes(PAGES[3])
        assert index() == 2


def test_check_finds_a_reranker_equal_to_stock(qwen, tmp_path):
    model, flags = reranker(qwen, tmp_path)
    command = [BIN / "raypool", "check", model, *flags, "--set", "encoder.graphs=off"]
    shown = subprocess.check_output(command, text=True)
    assert re.search(r"one of each .* as many .* ok", shown) and "The check passed." in shown
