"""H2OVL cuts an image into fewer tiles if its prompt has a second image. Stock vLLM is the twin."""

from io import BytesIO

import pypdfium2 as pdfium
import pytest
import ray
from transformers import AutoTokenizer

from raypool import Pool
from raypool.media.samples import png
from raypool.runtime.private import start_embedded
from tests.support.clips import b64
from tests.support.crowds import h2ovl
from tests.support.pdfs import numbered
from tests.support.prompts import (
    GREEDY,
    assert_parity,
    assert_same,
    assert_same_check_fails,
    data_uri,
    outcome,
    picture,
    user,
)
from tests.support.servers import raypool_serve, stock_vllm
from tests.support.wire import EIGHT, GENERATE, RENDER, as_chat, span_of, with_features

pytestmark = [pytest.mark.slow, pytest.mark.extended]

FLAGS = ["--trust-remote-code", "--enable-scale-out", "--max-model-len=2048"]
WIDE, TALL = (416, 160), (128, 352)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return h2ovl(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    with stock_vllm(model, tmp_path_factory.mktemp("stock"), flags=FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def server(model, stock, tmp_path_factory):
    config = {"model": model, "encoder": {"graphs": "off"}, "preprocessor": {"replicas": 1}}
    start_embedded(include_dashboard=False)
    flags = [*FLAGS, "--address", ray.get_runtime_context().gcs_address]
    try:
        with raypool_serve(config, tmp_path_factory.mktemp("pool"), flags=flags) as server:
            yield server
    finally:
        ray.shutdown()


@pytest.fixture(scope="module")
def pool(server):
    with Pool.attach() as pool:
        yield pool


def work(server):
    stats = server.stats()
    return stats["images_decoded"], stats["images_encoded"]


def test_every_shape_of_prompt_equals_stock(server, stock):
    assert_parity(server.chat, stock)


@pytest.mark.parametrize("counts", [(1, 2, 3, 1), (3, 1, 2, 1)])
def test_an_image_is_encoded_once_for_each_side_of_the_threshold(server, stock, counts):
    image, before = picture(10 + counts[0], WIDE), work(server)
    for count in counts:
        messages = [user(*[image] * count, "What is this?")]
        assert_same(server.chat(messages, **GREEDY), stock.chat(messages, **GREEDY))
    assert work(server) == (before[0] + 2, before[1] + 2)


def test_encode_treats_each_image_as_alone_which_in_a_crowd_would_be_wrong(server, stock, pool):
    files = picture(20, WIDE), picture(21, TALL)
    keys = [each.key for each in pool.encode([*files])]
    alone = [server.call(RENDER, messages=[user(file)]) for file in files]
    crowd = server.call(RENDER, messages=[user(*files)], **GREEDY)

    assert keys == [each["features"]["mm_hashes"]["image"][0] for each in alone]
    assert not {*keys} & {*crowd["features"]["mm_hashes"]["image"]}
    assert crowd["token_ids"] == outcome(stock.chat([user(*files)], **GREEDY))[0]
    assert len(span_of(crowd)) < len(span_of(alone[0]))


@pytest.mark.parametrize("count", [1, 2])
def test_the_token_routes_and_chunks_equal_stocks_chat(server, stock, pool, model, count):
    files = [picture(30, WIDE), picture(31, TALL)][:count]
    messages = [user(*files, "What is this?")]
    expected = stock.chat(messages, **GREEDY)
    ours, theirs = (each.call(RENDER, messages=messages, **GREEDY) for each in (server, stock))
    parts = [{"type": "image_url", "url": data_uri(file)} for file in files]
    loose = ours | {"features": None, "content_parts": parts}
    for request in (ours, theirs, with_features(ours, kwargs_data=None), loose):
        assert_same(as_chat(server.call(GENERATE, **request), request["token_ids"]), expected)
    parts[0]["url"] = data_uri(picture(32, WIDE))
    assert_same_check_fails(as_chat(server.call(GENERATE, **loose), ours["token_ids"]), expected)

    tokens, places = ours["token_ids"], ours["features"]["mm_placeholders"]["image"]
    chunks, end = [], 0
    for file, place in zip(files, places, strict=True):
        chunks.append({"type": "encoded_text", "tokens": tokens[end : place["offset"]]})
        chunks.append({"type": "image", "data": file})
        end = place["offset"] + place["length"]
    generated = pool.generate([*chunks, {"type": "encoded_text", "tokens": tokens[end:]}], **EIGHT)
    (sample,) = generated.samples
    got = generated.prompt_ids, sample.token_ids, pytest.approx(sample.logprobs, abs=1e-3)
    assert outcome(expected) == got


def test_as_in_stock_a_content_part_is_alone_beside_features(server, stock, model):
    first = stock.call(RENDER, messages=[user(picture(40, WIDE))], **GREEDY)
    more = AutoTokenizer.from_pretrained(model, trust_remote_code=True).encode("and <image> too")
    parts = [{"type": "image_url", "url": data_uri(picture(41, TALL))}]
    request = first | {"token_ids": first["token_ids"] + more, "content_parts": parts}
    ours, theirs = (each.call(GENERATE, **request) for each in (server, stock))
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    assert_same(as_chat(ours, more), as_chat(theirs, more))


@pytest.mark.parametrize(("pages", "images"), [(1, 0), (1, 1), (2, 0)])
def test_each_page_of_a_document_counts_as_an_image(server, stock, pages, images):
    file, others = numbered(pages, seed=pages + 2 * images), [picture(50, TALL)] * images
    drawn = [png(p.render(2).to_pil().convert("RGB")) for p in pdfium.PdfDocument(BytesIO(file))]
    part = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{b64(file)}"}}
    expected, before = stock.chat([user(*drawn, *others, "Read.")], **GREEDY), work(server)
    for _ in range(2):
        assert_same(server.chat([user(part, *others, "Read.")], **GREEDY), expected)
    assert work(server)[1] - before[1] == pages + images
    server.call("/v1/pool/reset_cache")  # which keeps what is known of each page
    before = work(server)
    assert_same(server.chat([user(part, *others, "Read.")], **GREEDY), expected)
    assert work(server)[0] - before[0] == pages + images
