"""The tests in this folder need no Ray, vLLM or network."""

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def stall():
    """Keeps a CUDA stream busy for some tenths of a second, so that a missing wait shows."""

    def stall(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)

    return stall
