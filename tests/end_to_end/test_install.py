"""The wheel is installed and served in tests/serve/test_serve.py."""

import pytest

from tests.support.checkpoints import build
from tests.support.prompts import assert_parity
from tests.support.servers import ROOT, installed_raypool, stock_vllm


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
@pytest.mark.extended
def test_an_install_from_a_git_url_serves_mistral_3_as_stock_vllm_does(tmp_path):
    model = build("mistral3", tmp_path)
    with (
        stock_vllm(model, tmp_path) as stock,
        installed_raypool(f"git+{ROOT.as_uri()}", {"model": model}, tmp_path) as server,
    ):
        assert_parity(server.chat, stock)
        assert "vLLM does not graph this tower" in server.stats()["encoders"][0]["eager_reason"]
