"""One question, as each route that takes images would have it, and one form for their answers."""

from tests.support.prompts import data_uri, user

CHAT, BATCH = "/v1/chat/completions", "/v1/chat/completions/batch"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATING = [CHAT, BATCH, "/invocations", RESPONSES, MESSAGES]
COUNTING = ["/tokenize", f"{MESSAGES}/count_tokens"]
RENDERING = [f"{CHAT}/render", f"{RESPONSES}/render", f"{MESSAGES}/render"]
EVERY_ROUTE = [*GENERATING, *COUNTING, *RENDERING]
# Random weights never end their thoughts, and only what follows those is the text.
DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}


def image(file=None, **fields):
    """A content that is an image: a file, a URL, or neither."""
    return {"url": data_uri(file) if isinstance(file, bytes) else file, **fields}


def chat_part(content):
    if not isinstance(content, dict):
        return content
    url, rest = content["url"], {k: v for k, v in content.items() if k != "url"}
    return {"type": "image_url", "image_url": url and {"url": url}, **rest}


def responses_part(content):
    if isinstance(content, str):
        return {"type": "input_text", "text": content}
    content = image(content) if isinstance(content, bytes) else content
    url, rest = content["url"], {k: v for k, v in content.items() if k != "url"}
    return {"type": "input_image", "image_url": url, "detail": "auto", **rest}


def messages_part(content):
    if isinstance(content, str):
        return {"type": "text", "text": content}
    url = (image(content) if isinstance(content, bytes) else content)["url"]
    if not url.startswith("data:image/png;base64,"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


def body_for(route, *contents, **fields):
    """A content is text, a file, or an `image`."""
    common = {"model": "tiny", "temperature": 0, **DIRECT}
    if route.startswith(RESPONSES):
        turn = {"role": "user", "content": [*map(responses_part, contents)]}
        return common | {"input": [turn], "max_output_tokens": 8} | fields
    if route.startswith(MESSAGES):
        turn = {"role": "user", "content": [*map(messages_part, contents)]}
        return common | {"messages": [turn], "max_tokens": 8} | fields
    messages = [user(*map(chat_part, contents))]
    return (
        common | {"messages": [messages] if route == BATCH else messages, "max_tokens": 8} | fields
    )


def post(server, route, *contents, headers=None, **fields):
    server.wait()
    return server.http.post(route, json=body_for(route, *contents, **fields), headers=headers)


def gist(response):
    """The prompt's length, and the text if the route generates."""
    assert response.status_code == 200, response.text
    body, route = response.json(), response.url.path
    if route in RENDERING:
        return len(body["token_ids"]), None
    if route in COUNTING:
        return body.get("count") or body["input_tokens"], None
    usage = body["usage"]
    if route == RESPONSES:
        return usage["input_tokens"], body["output"][-1]["content"][0]["text"]
    if route == MESSAGES:
        cached = (usage.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
        return usage["input_tokens"] + sum(cached), body["content"][-1]["text"]
    return usage["prompt_tokens"], body["choices"][0]["message"]["content"]


def ask(server, route, *contents, **fields):
    return gist(post(server, route, *contents, **fields))
