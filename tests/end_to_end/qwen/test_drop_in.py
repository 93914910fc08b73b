"""The same requests to `vllm serve` and to `raypool serve`, which were given the same flags."""

import json
import re

import httpx
import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from raypool.vllm_compat.routes import why_not_served
from tests.support.prompts import data_uri, picture, user
from tests.support.servers import KEY, ROOT
from tests.support.vllm_surface import declared_routes
from tests.support.wire import EIGHT, GENERATE, events, refusal

pytestmark = pytest.mark.slow

A, B = picture(1, (160, 96)), picture(2, (96, 128))
SEE = [user(A, "What is this?")]
DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}
SIZE = {"type": "object", "properties": {"size": {"enum": ["big", "small"]}}, "required": ["size"]}
SIZE["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": SIZE}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": SIZE}}
CALL = '<tool_call>{"name": "zoom", "arguments": {"size": "big"}}</tool_call>'
LONG = {"max_tokens": 90, "ignore_eos": False, **DIRECT}
END_OF_THOUGHT = 49157
ENGINE_0 = {"X-data-parallel-rank": "0"}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def chat(messages=SEE, **fields):
    return "/v1/chat/completions", {"messages": messages, **EIGHT, **fields}


def named(tool):
    return {"type": "function", "function": {"name": tool}}


def complete(prompt="Once upon", **fields):
    return "/v1/completions", {"prompt": prompt, **EIGHT, **fields}


REQUESTS = {
    "plain": chat(**DIRECT),
    "text only": chat([{"role": "system", "content": "Be brief."}, user("Hi")]),
    "two images": chat([user(A, "and", B)]),
    "seeded sampling": chat(temperature=0.9, top_p=0.9, top_k=50, min_p=0.01, seed=7),
    "n": chat(temperature=1, n=3, seed=1),
    "stop string": chat(stop=["e", "a"], include_stop_str_in_output=True, **DIRECT),
    "stop token": chat(logit_bias={"99": 100}, stop_token_ids=[99], min_tokens=3),
    "logprobs": chat(logprobs=True, top_logprobs=3, prompt_logprobs=1),
    "penalties": chat(frequency_penalty=-2, presence_penalty=-2, repetition_penalty=0.5),
    "allowed tokens": chat(allowed_token_ids=[500, 501, 502], bad_words=["the"]),
    "beam search": chat(use_beam_search=True, n=2, max_tokens=3),
    "end of text": chat(logit_bias={"2": 100}, ignore_eos=False),
    "max_completion_tokens": chat(max_completion_tokens=3, max_tokens=None),
    "stream with usage": chat(**USAGE, **DIRECT),
    "stream of n": chat(**USAGE, n=2, temperature=1, seed=3, logprobs=True),
    "reasoning": chat(
        allowed_token_ids=[500, END_OF_THOUGHT], logit_bias={"500": 20}, frequency_penalty=2,
        max_tokens=24,
    ),
    "automatic tool call": chat(tools=TOOLS, structured_outputs={"choice": [CALL]}, **LONG),
    "named tool": chat(tools=TOOLS, tool_choice=named("zoom"), **LONG),
    "required tool, streamed": chat(tools=TOOLS, tool_choice="required", **USAGE, **LONG),
    "json schema": chat(response_format=SCHEMA, **LONG),
    "regex": chat(structured_outputs={"regex": "[0-9]{3}"}, **LONG),
    "cache salt and priority": chat(cache_salt="mine", priority=3),
    "template arguments": chat(chat_template_kwargs={"greeting": "Good morning. "}),
    "own template": chat([user("Hi")], chat_template="Say {{ messages | length }}"),
    "prefill and echo": chat(
        [*SEE, {"role": "assistant", "content": "It is"}],
        continue_final_message=True, add_generation_prompt=False, echo=True, **DIRECT,
    ),
    "truncated": chat([user(" word" * 50)], truncate_prompt_tokens=10),
    "another served name": chat(model="alias"),
    "completion": complete(logprobs=2, echo=True),
    "completions of tokens": complete([[5, 6, 7], [8, 9]], n=2, temperature=1, seed=2),
    "completion, streamed": complete(**USAGE),
    "tokenize text": ("/tokenize", {"prompt": "Hello there", "return_token_strs": True}),
    "tokenize images": ("/tokenize", {"messages": [user(A, "and", B)], "tools": TOOLS}),
    "detokenize": ("/detokenize", {"tokens": [500, 501, 2]}),
    "generate": (GENERATE, {"token_ids": [5, 6], "sampling_params": EIGHT, "output_mode": "text"}),
    "404 model": chat(model="other"),
    "400 temperature": chat(temperature=-1),
    "400 type": chat(n="many"),
    "400 too long": chat([user(A, " word" * 250)]),
    "400 too many images": chat([user(*[A] * 5)]),
    "400 broken image": chat([user(A[:-40])]),
    "400 unknown tool": chat(tools=TOOLS, tool_choice=named("x")),
    "400 schema": chat(structured_outputs={"regex": "("}),
    "400 no prompt": complete(None),
    "400 token": complete([10**6]),
}  # fmt: skip
# What differs from call to call, even on one server.
VOLATILE = {"id", "request_id", "created", "system_fingerprint", "prompt_tokens_details"}


def stable(value, number=lambda value, **_: value, name=None):
    if isinstance(value, dict):
        return {
            key: stable(item, number, key) for key, item in value.items() if key not in VOLATILE
        }
    if isinstance(value, list):
        return [stable(item, number) for item in value]
    if name == "rank":  # among thousands, neighbours differ by less than float32's rounding
        return number(value, rel=1e-3)
    return number(value, abs=1e-3) if isinstance(value, float) else value


def folded(chunks):
    """A stream's text, finish reasons and usage, however they were cut into events."""
    whole = {"usage": chunks[-1]["usage"]}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta = choice.get("delta", choice)
        texts = {name: delta.get(name) for name in ("text", "content", "reasoning")}
        for call in delta.get("tool_calls") or ():
            texts |= call["function"]
        for name, text in (texts | {"finish": choice.get("finish_reason")}).items():
            key = f"{choice['index']}.{name}"
            whole[key] = whole.get(key, "") + (text or "")
    return whole


def ask(server, case):
    server.wait()
    path, body = REQUESTS[case]
    response = server.http.post(path, json=body)
    assert response.status_code == (int(case[:3]) if case[:3].isdigit() else 200), response.text
    if response.status_code != 200:
        return {
            "code": response.json()["error"]["code"],
            "fields": sorted(response.json()["error"]),
        }
    return folded(events(response)) if body.get("stream") else response.json()


@pytest.mark.parametrize("case", REQUESTS)
def test_status_text_finish_reason_and_usage_agree(server, stock_qwen, case):
    expected = stable(ask(stock_qwen, case), pytest.approx)
    assert stable(ask(server, case)) == expected


def test_the_parsers_and_the_grammar_take_effect(server):
    def message(case):
        return ask(server, case)["choices"][0]["message"]

    (call,) = message("automatic tool call")["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "zoom",
        {"size": "big"},
    )
    assert message("reasoning")["reasoning"] and message("reasoning")["content"]
    assert re.fullmatch("[0-9]{3}", message("regex")["content"])
    with_greeting, without = (
        ask(server, case)["usage"] for case in ("template arguments", "plain")
    )
    assert with_greeting["prompt_tokens"] > without["prompt_tokens"]


def test_the_small_routes_agree(server, stock_qwen):
    stock_qwen.wait()
    for path in ("/version", "/tokenizer_info", "/inference/v1/render_fingerprint"):
        ours, theirs = (each.http.get(path) for each in (server, stock_qwen))
        assert (ours.status_code, ours.json()) == (200, theirs.json())
    ours, theirs = (s.http.get("/v1/models").json()["data"] for s in (server, stock_qwen))
    assert [(m["id"], m["max_model_len"]) for m in ours] == [("tiny", 256), ("alias", 256)]
    assert [m["id"] for m in theirs] == ["tiny", "alias"]


def test_a_cache_salt_keeps_prefixes_apart(server):
    def cached(salt):
        _, body = chat([user(A, " word" * 60)], cache_salt=salt, max_tokens=1)
        response = server.http.post("/v1/chat/completions", json=body, headers=ENGINE_0)
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in ("a", "a", "b")] == [False, True, False]
    server.call("/v1/pool/reset_cache")
    assert server.stats()["cache"]["entries"] == server.stats()["cache"]["pixels_bytes"] == 0
    assert cached("b") == 0


def test_data_parallel_size_became_engines_and_a_rank_picks_one(server):
    before = [engine["requests"] for engine in server.stats()["engines"]]
    path, body = complete(max_tokens=1)
    for _ in range(3):
        server.http.post(path, json=body, headers=ENGINE_0)
    assert [engine["requests"] for engine in server.stats()["engines"]] == [
        before[0] + 3,
        before[1],
    ]
    beyond = server.http.post(path, json=body, headers={"X-data-parallel-rank": "2"})
    assert "out of range [0, 2)" in refusal(beyond)
    assert "mm_processor_cache_gb has no effect" in server.log


@pytest.mark.parametrize("field", ["ec_transfer_params", "kv_transfer_params"])
def test_a_declared_field_that_cannot_take_effect_is_refused_by_name(server, field):
    assert field in ChatCompletionRequest.model_fields
    response = server.post(SEE, **{field: {"image": {"a": 1}}})
    assert field in refusal(response) and response.json()["error"]["param"] == field


@pytest.mark.parametrize(
    ("field", "value"), [("return_prompt_features", True), ("encode_media_fragment", "image")]
)
def test_a_field_for_vllms_own_encoder_servers_is_refused_by_name(server, field, value):
    body = {"token_ids": [5, 6], "sampling_params": EIGHT}
    response = server.http.post(GENERATE, json=body | {field: value})
    assert field in refusal(response) and response.json()["error"]["param"] == field
    assert server.call(GENERATE, **body, **{field: None})["choices"]


def test_an_invocation_cannot_reach_a_route_that_is_refused(server):
    response = server.http.post("/invocations", json={"state": "A cat.", "questions": {}})
    assert "/v1/systemone is not supported" in refusal(response, 404)


def test_every_route_of_vllm_works_or_is_refused_by_name_and_is_documented(server):
    routes = [(method.replace("websocket", "get"), path) for method, path in declared_routes()]
    manual = (ROOT / "docs" / "migrating.md").read_text()
    assert len(routes) > 60
    served = server.http.get("/openapi.json").json()["paths"].keys() | {"/docs"}
    # These would stop a server that other tests share, or need a trainer. See ../rl.
    trainers = {path for _, path in routes if re.match("/(pause|sleep|release|.*_weight_)", path)}
    assert trainers <= served
    for method, path in routes:
        response = None if path in trainers else server.http.request(method, path, json={})
        if path not in served:
            assert refusal(response, 404) == why_not_served(path)
        elif "{response_id}" in path:
            assert "not found" in refusal(response, 404)
        elif response is not None:
            assert response.status_code in (200, 400), path
        prefixes = ("/".join(path.split("/")[:n]) for n in (2, 3))
        assert f"`{path}`" in manual or any(f"`{p}/*`" in manual for p in prefixes), path


def test_the_api_key_guards_every_route_but_health(server):
    with httpx.Client(base_url=server.url) as anyone:
        assert anyone.get("/health").status_code == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}):
            for path in ("/v1/models", "/v1/pool", "/version", "/ping", "/", "/metrics"):
                assert "API key" in refusal(anyone.get(path, headers=headers), 401)
            for path in ("/tokenize", GENERATE, "/v1/encode", "/v1/pool/reset_cache"):
                assert anyone.post(path, json={}, headers=headers).status_code == 401
        asking = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
        preflight = anyone.options("/v1/chat/completions", headers=asking)
    assert preflight.headers["access-control-allow-origin"] == "http://app.test"
    assert KEY not in json.dumps(server.stats()) + server.log
    echoed = server.http.get("/v1/models", headers={"X-Request-Id": "mine"})
    assert echoed.headers["x-request-id"] == "mine"
    assert server.chat([user("Hi")], max_tokens=1, request_id="own")["id"] == "chatcmpl-own"
    assert httpx.get(server.url, auth=("anyone", KEY)).status_code == 200
    assert httpx.get(f"{server.url}/v1/pool", auth=("anyone", KEY)).status_code == 401


def test_vllms_own_image_embeds_format_is_refused(server):
    part = {"type": "image_embeds", "image_embeds": data_uri(A).partition(",")[2]}
    assert "takes images, not embeddings" in refusal(server.post([user(part)]))


def test_a_401_is_counted(server):
    def count():
        return (
            server.http.get("/metrics").text.split('responses_total{status="401"} ')[1].split()[0]
        )

    before = count()
    wrong = {"Authorization": "Bearer wrong"}
    assert server.http.post("/v1/chat/completions", headers=wrong).status_code == 401
    assert float(count()) == float(before) + 1
