"""A PDF in a request is its pages. Stock vLLM, which is sent those as images, is the twin."""

import pytest

from raypool import BadRequestError
from tests.support.clips import b64
from tests.support.pdfs import numbered, pdf
from tests.support.pooling import pages_of, pdf_part
from tests.support.prompts import picture, user
from tests.support.routes import (
    CHAT,
    MESSAGES,
    RESPONSES,
    ask,
    body_for,
    gist,
    messages_part,
    responses_part,
)
from tests.support.wire import GENERATE, RENDER, refusal

pytestmark = pytest.mark.slow

SMALL = (64, 32)
A, ASK = picture(701, (64, 64)), "What is this?"


def part_for(route, file, **fields):
    data = {"file_data": file and f"data:application/pdf;base64,{b64(file)}", "filename": "a.pdf"}
    if route == MESSAGES:
        source = {"type": "base64", "media_type": "application/pdf", "data": b64(file)}
        return {"type": "document", "source": source}
    if route == RESPONSES:
        return {"type": "input_file", **data, **fields}
    return {"type": "file", "file": data, **fields}


def post(server, route, file, *contents, **fields):
    """The document comes after the first of the contents."""
    server.wait()
    body = body_for(route, *contents)
    body.get("input", body.get("messages"))[0]["content"].insert(1, part_for(route, file, **fields))
    return server.http.post(route, json=body)


def work(server):
    stats = server.stats()
    return stats["images_decoded"], stats["images_encoded"]


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, "/tokenize"])
def test_a_pdf_is_its_pages_in_its_place(server, stock_qwen, route):
    file = numbered(3, size=SMALL)
    expected = ask(stock_qwen, route, "Read", *pages_of(file), A, ASK)
    assert gist(post(server, route, file, "Read", A, ASK)) == expected


def tool_turns(route, parts):
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
        return {"input": [call, {"type": "function_call_output", "call_id": "c", "output": parts}]}
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": parts}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": turns}


@pytest.mark.parametrize(
    ("route", "form"), [(RESPONSES, responses_part), (MESSAGES, messages_part)]
)
def test_a_tools_pdf_is_seen_and_what_cannot_be_is_refused(server, stock_qwen, route, form):
    file = numbered(2, size=SMALL)
    expected = ask(stock_qwen, route, **tool_turns(route, [*map(form, pages_of(file))]))
    assert ask(server, route, **tool_turns(route, [part_for(route, file)])) == expected
    unknown = body_for(route, **tool_turns(route, [{"type": "resource", "uri": "a"}]))
    assert "'resource' cannot be read" in refusal(server.http.post(route, json=unknown))


def test_a_second_question_draws_and_encodes_nothing(server, pool, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(file := numbered(3, seed=1, size=SMALL))
    decoded, encoded = work(server)
    first = gist(post(server, CHAT, file, "One", uuid="report"))
    assert work(server) == (decoded + 3, encoded + 3)

    assert gist(post(server, CHAT, None, "One", uuid="report")) == first
    answer = pool.chat([user("Two", {"type": "file", "file": {"file_data": path}})], max_tokens=1)
    pages = pool.encode(path, modality="document")
    assert answer.trace.sources == [page.source for page in pages] == ["hit"] * 3
    assert len({page.key for page in pages}) == 3
    assert work(server) == (decoded + 3, encoded + 3)


def test_one_page_is_all_that_is_drawn_and_a_request_can_keep_it_out_of_the_cache(
    server, stock_qwen
):
    file = numbered(3, seed=3, size=SMALL)
    for page, keeps in ((2, False), (3, True)):
        expected = ask(stock_qwen, CHAT, pages_of(file)[page - 1], ASK)
        body = body_for(CHAT, messages=[user(pdf_part(file, page=page), ASK)])
        entries, (decoded, encoded) = server.stats()["cache"]["entries"], work(server)
        assert gist(server.http.post(CHAT, json=body | {"keep_in_cache": keeps})) == expected
        assert work(server) == (decoded + 1, encoded + 1)
        assert server.stats()["cache"]["entries"] == entries + keeps


def test_a_first_page_that_comes_back_as_tensors_leaves_its_document_whole(server, pool):
    file = numbered(2, seed=2, size=SMALL)
    rendered = post(server, RENDER, file, ASK).json()
    pool.reset_cache()
    server.call(GENERATE, **rendered)
    assert len(pool.encode(file, modality="document")) == 2


def test_a_document_that_cannot_be_seen_whole_is_refused_at_once(server, pool):
    portfolio = pdf(b"", catalog=b"/Collection<<>>")
    for file, cause in {
        numbered(101): "document 1: it has 101 pages, but media.max_pages is 100",
        numbered(4, size=SMALL): "5 pages and images, but one prompt may have at most 4",
        portfolio: "document 1: the document is a PDF portfolio",
        b"name,sum": "document 1: not a PDF or an image",
    }.items():
        decoded, _ = work(server)
        assert cause in refusal(post(server, CHAT, file, A))
        assert work(server)[0] <= decoded + 1
    # The first page has 252 tokens, so only the others show that the prompt is too long.
    _, encoded = work(server)
    too_long = post(server, CHAT, numbered(3, size=(612, 792)), A)
    assert "maximum context length (256)" in refusal(too_long) and work(server)[1] == encoded
    with pytest.raises(BadRequestError, match="image 1: this is a PDF, not an image"):
        pool.chat([user(numbered(1))])
