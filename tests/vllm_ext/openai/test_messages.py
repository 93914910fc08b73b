import pytest

from raypool import BadRequestError
from raypool.types import Part
from raypool.vllm_ext.openai.messages import name_media, take_media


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


def test_a_uuid_cannot_make_vllm_read_a_text_part_as_media():
    stubbed, _ = take_media(parts({"type": "text", "text": "hi", "uuid": "1", "video_url": "v"}))
    assert "uuid" not in stubbed[0]["content"][0]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": None}, "image 1 has no url"),
        ({"audio_embeds": "a"}, "audio_embeds parts are not supported"),
        ({"type": "input_audio", "input_audio": {}}, "audio 1 has no data"),
        ({"text": "hi"}, "no 'type'"),
    ],
)
def test_a_part_that_cannot_be_served_is_refused(part, cause):
    with pytest.raises(BadRequestError, match=cause):
        take_media(parts(part))
