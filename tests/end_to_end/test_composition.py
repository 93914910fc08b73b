"""Pools in Serve applications of their users' own, such as the examples'."""

import httpx
import openai
import pytest
import yaml
from ray import serve

from examples import serve_composition, two_models
from raypool.errors import UnsupportedError
from raypool.serve import build_pool
from tests.support.checkpoints import build
from tests.support.oracle import greedy_text
from tests.support.pooling import is_close, late_interaction, scores_of
from tests.support.prompts import part, picture, user
from tests.support.servers import free_port, stock_vllm

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.usefixtures("local_ray")]

FILE = picture(171, (96, 64))
MESSAGES = [user(FILE, "What is this?")]


@pytest.fixture
def url():
    serve.start(http_options={"host": "127.0.0.1", "port": (port := free_port())})
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()


def config_of(model, name):
    args = {"max_model_len": 512, "kv_cache_memory_bytes": "64M"}
    return {"model": model, "name": name, "encoder": {"graphs": "off"}, "engine": {"args": args}}


def test_an_application_calls_its_pool_by_handle(url, qwen):
    serve.run(serve_composition.build(config_of(qwen, "captions")))
    good, bad = (httpx.post(f"{url}/caption", content=c, timeout=120) for c in (FILE, FILE[:-40]))
    assert good.json() == {"caption": greedy_text(qwen, MESSAGES, 16)}
    assert bad.status_code == 400 and bad.json()["detail"].startswith("image 1: cannot be decoded")


def test_two_models_answer_at_one_address(url, qwen, tmp_path):
    models = {"new": qwen, "old": build("qwen2_5_vl", tmp_path)}
    for name, model in models.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config_of(model, name)))
    serve.run(two_models.build({name: str(tmp_path / f"{name}.yaml") for name in models}))

    client, texts = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), set()
    for model in client.models.list():
        ask = {"model": model.id, "messages": MESSAGES, "temperature": 0, "max_tokens": 6}
        whole = client.chat.completions.create(**ask).choices[0].message.content
        chunks = client.chat.completions.create(**ask, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert whole == streamed == greedy_text(models[model.id], MESSAGES, 6)
        texts.add(whole)
    assert len(texts) == 2


def test_a_handle_embeds_and_reranks_as_stock_does(url, qwen, tmp_path):
    model, flags = late_interaction(qwen, tmp_path)
    images = [part(FILE), part(picture(172, (96, 64)))]
    with stock_vllm(model, tmp_path, flags=flags) as stock:
        ranked = stock.call("/rerank", query="?", documents=[{"content": [i]} for i in images])
        vectors = stock.call("/pooling", messages=MESSAGES)["data"][0]["data"]

    handle = serve.run(build_pool(config_of(model, "search")), route_prefix=None)
    assert is_close(handle.embed.remote([MESSAGES]).result()[0].data, vectors)
    assert is_close(handle.score.remote("?", images).result().scores, scores_of(ranked))
    best = handle.rerank.remote("?", images, top_n=1).result()
    assert best.indices == [ranked["results"][0]["index"]]
    with pytest.raises(UnsupportedError, match="cannot classify"):
        handle.classify.remote("Hello").result()
