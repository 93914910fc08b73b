"""What one API key can learn of another's requests."""

import pytest

from tests.end_to_end.qwen.conftest import OTHER_KEY
from tests.support.prompts import picture, user
from tests.support.wire import GENERATE, RENDER, refusal, with_features

pytestmark = pytest.mark.slow

OTHER = {"Authorization": f"Bearer {OTHER_KEY}"}


def test_a_key_alone_is_served_only_to_a_client_that_has_sent_the_image(server):
    rendered = server.call(RENDER, messages=[user(picture(711, (64, 64)))], max_tokens=1)
    alone = with_features(rendered, kwargs_data=None)
    server.call(GENERATE, **alone)

    unknown = server.http.post(GENERATE, json=with_features(alone, mm_hashes={"image": ["0" * 64]}))
    theirs = server.http.post(GENERATE, json=alone, headers=OTHER)
    assert "resend" in refusal(theirs) and theirs.json() == unknown.json()
    for body in (rendered, alone):
        assert server.http.post(GENERATE, json=body, headers=OTHER).status_code == 200
