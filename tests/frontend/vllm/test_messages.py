import pytest

from raypool import BadRequestError
from raypool.frontend.vllm.messages import name_media, take_media, with_listed_parts, with_pages
from raypool.protocol.media import Layout, Part


def parts(*content):
    return [{"role": "user", "content": list(content)}]


def test_every_spelling_of_an_image_is_taken_out_in_order():
    messages = parts(
        {"type": "image_url", "image_url": {"url": "a", "detail": "low"}},
        {"image_url": "b"},
        {"type": "text", "text": "hi", "image_url": None},
        {"type": "input_image", "image_url": "c", "uuid": "mine"},
    )
    stubbed, taken = take_media(messages)
    assert [*taken.values()] == [Part("a"), Part("b"), Part("c", "mine")]
    assert take_media(stubbed, held=taken) == (stubbed, taken)
    content = name_media(stubbed, "xyz")[0]["content"]
    assert [part.get("uuid") for part in content] == ["x", "y", None, "z"]
    assert not any(part.get("image_url") for part in content)
    assert messages[0]["content"][1] == {"image_url": "b"}


@pytest.mark.parametrize("kind", [{}, {"type": "image_url"}])
@pytest.mark.parametrize("nothing", [None, "", {}, {"url": None}, {"url": ""}])
def test_every_spelling_of_a_uuid_alone(kind, nothing):
    _, taken = take_media(parts({**kind, "image_url": nothing, "uuid": "mine"}))
    assert [*taken.values()] == [Part(None, "mine")]


def test_a_text_part_without_text_is_refused():
    with pytest.raises(BadRequestError, match="input_text part's text must be a string"):
        with_listed_parts(*parts({"type": "input_text", "content": "hi"}))


def test_a_uuid_cannot_make_vllm_read_a_text_part_as_media():
    stubbed, _ = take_media(parts({"type": "text", "text": "hi", "uuid": "1", "video_url": None}))
    assert stubbed[0]["content"] == [{"type": "text", "text": "hi"}]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": None}, "image 1 has no url"),
        ({"audio_embeds": "a"}, "audio_embeds parts are not supported"),
        ({"type": "input_audio", "input_audio": {}}, "audio 1 has no data"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, "document 1 has no file_data"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "stores no files"),
        ({"type": "input_file", "file_data": "a", "file_url": "b"}, "both file_data and file_url"),
        ({"type": "text", "text": "hi", "uuid": "1", "video_url": "v"}, "also has video_url"),
        ({"type": "image_url", "image_url": "a", "text": "hi"}, "also has text"),
        ({"image_url": "a", "audio_url": "b"}, "also has audio_url"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        ({"type": "image", "data": "a", "mimeType": "image/png"}, "image parts are not supported"),
        (None, "a content part is None"),
        ({"text": "hi"}, "no 'type'"),
    ],
)
def test_a_part_that_cannot_be_served_is_refused(part, cause):
    with pytest.raises(BadRequestError, match=cause):
        take_media(parts(part))


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ({"type": "file", "file": {"file_data": "JVBERi0x"}}, "data:;base64,JVBERi0x"),
        ({"file": {"file_data": "data:,%PDF", "filename": "a.pdf"}}, "data:,%PDF"),
        ({"type": "file", "file": {"file_data": b"%PDF"}}, b"%PDF"),
        ({"type": "file", "file": {"file_data": "/in/a.pdf"}}, "/in/a.pdf"),
        (
            {"type": "input_file", "file_url": "https://a.test/a", "file_id": None},
            "https://a.test/a",
        ),
    ],
)
def test_every_spelling_of_a_document(part, source):
    stubbed, taken = take_media(parts(part))
    assert [*taken.values()] == [Part(source, is_document=True)]
    assert take_media(stubbed, held=taken) == (stubbed, taken)


def test_a_documents_stub_is_repeated_in_its_place_for_each_page():
    text, document = {"type": "text", "text": "hi"}, {"type": "input_file", "file_url": "a"}
    stubbed, taken = take_media([*parts(document, text, {"image_url": "b"}), *parts(document)])
    counts = {"a": 3, "b": 3, "c": 3, "d": 1, "e": 2, "f": 2}
    images = [(key, Layout(4, pages=count)) for key, count in counts.items()]
    named = name_media(with_pages(stubbed, taken.values(), images), counts)
    assert [[part.get("uuid") for part in message["content"]] for message in named] == [
        ["a", "b", "c", None, "d"],
        ["e", "f"],
    ]
