"""Generated images, messages made of them, and what it means for two answers to agree."""

import base64
import random
from io import BytesIO

import pytest
from PIL import Image, ImageDraw

GREEDY = {
    "temperature": 0,
    "max_tokens": 8,
    "ignore_eos": True,
    "logprobs": True,
    "return_token_ids": True,
}


def encode(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def picture(seed, size=(320, 240)):
    """A PNG of a few coloured shapes."""
    rng = random.Random(seed)
    image = Image.new("RGB", size, tuple(rng.choices(range(256), k=3)))
    draw = ImageDraw.Draw(image)
    for paint in (draw.ellipse, draw.rectangle, draw.ellipse):
        x, y = (rng.randrange(side // 2) for side in size)
        paint((x, y, x + size[0] // 2, y + size[1] // 2), tuple(rng.choices(range(256), k=3)))
    return encode(image)


def data_uri(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def part(content):
    if isinstance(content, bytes):
        return {"type": "image_url", "image_url": {"url": data_uri(content)}}
    return {"type": "text", "text": content} if isinstance(content, str) else content


def user(*contents):
    return {"role": "user", "content": [part(content) for content in contents]}


def conversations(a, b):
    """The shapes that a prompt takes, by name."""
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return {
        "no image": [user("Name a colour.")],
        "one image": [user(a, "What is this?")],
        "two images": [user(a, "and", b, "How do they differ?")],
        "the same image twice": [user(a, a, "Are they equal?")],
        "an earlier turn's image": [
            user(a, "Look."),
            {"role": "assistant", "content": "I see shapes."},
            user("What colour are they?"),
        ],
        "an image in a tool message": [
            user("Take a screenshot."),
            {"role": "assistant", "content": "Here.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [part(a)]},
        ],
    }


def outcome(answer):
    """Prompt ids, token ids and log-probabilities, from HTTP's JSON or from `Pool.chat`."""
    answer = answer if isinstance(answer, dict) else answer.model_dump()
    choice = answer["choices"][0]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert answer["prompt_token_ids"] and len(logprobs) == len(choice["token_ids"]) > 0
    return answer["prompt_token_ids"], choice["token_ids"], logprobs


def assert_same(answer, expected):
    prompt, tokens, logprobs = outcome(answer)
    expected_prompt, expected_tokens, expected_logprobs = outcome(expected)
    assert prompt == expected_prompt
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)


def assert_samples_equal(answer, expected, n):
    answer = answer if isinstance(answer, dict) else answer.model_dump()
    assert len(answer["choices"]) == n
    for choice in answer["choices"]:
        assert_same(answer | {"choices": [choice]}, expected)


def assert_same_check_fails(answer, expected):
    """The prompts are equal token for token, so only the rows can make `assert_same` fail."""
    assert outcome(answer)[0] == outcome(expected)[0]
    with pytest.raises(AssertionError):
        assert_same(answer, expected)


def assert_parity(chat, stock):
    """Every shape of prompt equals stock vLLM's on non-square images, and none does if swapped."""
    wide, tall = (416, 160), (128, 352)
    cases = conversations(picture(1, wide), picture(2, tall))
    swapped = conversations(picture(3, wide), picture(2, tall))
    for case, messages in cases.items():
        expected = stock.chat(messages, **GREEDY)
        assert_same(chat(messages, **GREEDY), expected)
        if case != "no image":
            assert_same_check_fails(chat(swapped[case], **GREEDY), expected)
