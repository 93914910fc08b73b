"""The demo, with SmolVLM's real weights on CUDA graphs."""

import subprocess
import sys

import pytest

from tests.support.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_the_demo_reads_its_pictures():
    demo = [sys.executable, "examples/demo.py", "", "", "tests/simulated_gpu/demo.yaml"]
    command = [sys.executable, "-m", "tests.simulated_gpu", *demo]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    answers = [line.lower() for line in done.stdout.splitlines() if line.startswith("  ")]
    for word in ("red", "open", "blue"):
        assert any(word in answer for answer in answers), done.stdout
    assert done.stdout.count("miss, CUDA-graphed tower") == 3, done.stdout
    assert done.stdout.count("cache hit  |") == 2
