"""What one API key can learn of another's requests."""

import pytest

from tests.end_to_end.qwen.conftest import OTHER_KEY
from tests.support.prompts import data_uri, picture, user
from tests.support.wire import GENERATE, RENDER, refusal, with_features

pytestmark = pytest.mark.slow

OTHER = {"Authorization": f"Bearer {OTHER_KEY}"}


def test_a_key_alone_is_served_only_to_a_client_that_has_sent_the_image(server):
    request = {"messages": [user(picture(711, (64, 64)))], "max_tokens": 1}
    rendered = server.call(RENDER, **request)
    alone = with_features(rendered, kwargs_data=None)
    server.call(GENERATE, **alone)

    unknown = server.http.post(GENERATE, json=with_features(alone, mm_hashes={"image": ["0" * 64]}))
    theirs = server.http.post(GENERATE, json=alone, headers=OTHER)
    assert "resend" in refusal(theirs) and theirs.json() == unknown.json()
    server.http.post(RENDER, json=request, headers=OTHER)
    assert server.http.post(GENERATE, json=alone, headers=OTHER).status_code == 200


def test_source_and_server_timing_tell_nothing_of_another_keys_requests(server):
    def source(headers=None):
        response = server.http.post("/v1/encode", json={"images": [image]}, headers=headers)
        return response.json()["data"][0]["source"]

    image = data_uri(file := picture(712, (64, 64)))
    server.wait()
    assert [source(), source(), source(OTHER), source(OTHER)] == ["miss", "hit", "miss", "hit"]
    server.call("/v1/pool/reset_cache")
    assert [source(OTHER), source()] == ["miss", "miss"]

    timings = server.post([user(file)], max_tokens=1).headers["server-timing"]
    assert [each.partition(";")[0] for each in timings.split(", ")] == ["read", "total"]


@pytest.mark.parametrize("path", ["/", "/v1/pool", "/metrics", "/engines/0/metrics"])
def test_only_the_first_key_reads_the_counters(server, path):
    assert "first of the server's API keys" in refusal(server.http.get(path, headers=OTHER), 403)
    assert server.http.get(path).status_code == 200


def test_tensors_lead_to_their_image_only_for_a_client_that_has_sent_it(server):
    rendered = server.call(RENDER, messages=[user(picture(713, (64, 64)))], max_tokens=1)
    key = rendered["features"]["mm_hashes"]["image"][0]
    body = rendered | {"return_token_ids": True}
    assert key not in server.http.post(GENERATE, json=body, headers=OTHER).raise_for_status().text
    assert key in server.http.post(GENERATE, json=body).text
