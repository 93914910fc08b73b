"""The wheel is installed and served in tests/serve/test_serve.py."""

import pytest

from tests.support.prompts import picture, user
from tests.support.servers import ROOT, installed_raypool


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_an_install_from_a_git_url_serves_an_image(qwen, tmp_path):
    config = {"model": qwen, "encoder": {"graphs": "off"}}
    with installed_raypool(f"git+{ROOT.as_uri()}", config, tmp_path) as server:
        answer = server.chat([user(picture(1), "What is this?")], max_tokens=3, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 3
        (encoder,) = server.stats()["encoders"]
        assert (encoder["eager_runs"], encoder["eager_reason"]) == (1, "encoder.graphs is off")
