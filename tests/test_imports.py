"""Importing vLLM takes seconds and much memory, so the processes that can do without it must."""

import subprocess
import sys

import pytest

from tests.support.servers import ROOT


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("cli media.page_process", "ray torch vllm"),
        ("router.actor supervisor.actor client batch.job frontend.http.listener", "torch vllm"),
        ("pool serve", "vllm"),
    ],
)
def test_a_process_imports_no_more_than_it_needs(modules, unwanted):
    imports = ", ".join(f"raypool.{name}" for name in modules.split())
    script = f"import sys, {imports}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {*done.stdout.split()} & {*unwanted.split()} == set()
