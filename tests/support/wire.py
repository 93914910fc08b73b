"""The token routes as a client uses them."""

import copy
import json

GENERATE = "/inference/v1/generate"
RENDER = "/v1/chat/completions/render"
EIGHT = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert lines[-1] == "[DONE]"
    return [json.loads(line) for line in lines[:-1]]


def with_features(rendered, **changes):
    rendered = copy.deepcopy(rendered)
    rendered["features"] |= changes
    return rendered


def with_mask(rendered, mask):
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    return with_features(rendered, mm_placeholders={"image": [place | {"is_embed": mask}]})


def span_of(rendered, index=0):
    place = rendered["features"]["mm_placeholders"]["image"][index]
    return rendered["token_ids"][place["offset"] : place["offset"] + place["length"]]


def as_chat(generated, prompt_ids):
    """In the shape that `assert_same` reads."""
    return generated | {"prompt_token_ids": prompt_ids}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]
