"""The `cuda` tests on a simulated GPU, and proof that faults make them fail there."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.simulated_gpu.machine import ROOT, Machine

pytestmark = pytest.mark.slow

REGION = "tests/device/test_region.py::"
DOWNLOAD = "tests/device/test_download.py::"
# A file, a wait to take out of it, the test that must then fail, and what it must say.
FAULTS = [
    (
        "region.py",
        "current.wait_event(arrived)",
        REGION + "test_a_load_is_unfinished_until_its_copy_ends_and_the_model_waits_for_it",
        r"race: a read .* does not wait for a write by a copy in .*RegionReader._copy",
    ),
    (
        "download.py",
        "self._arrived.synchronize()",
        DOWNLOAD + "test_the_tower_goes_on_while_rows_cross_and_does_not_harm_them",
        r"equal of Tensor.*nan",
    ),
    (
        "download.py",
        "batch.record_stream(stream)",
        DOWNLOAD + "test_the_tower_goes_on_while_rows_cross_and_does_not_harm_them",
        r"race: a write .* does not wait for a read by a copy in .*Download.__init__",
    ),
]
MISSING_KERNEL = """
import torch

def test_it():
    import vllm._custom_ops

    torch.ops._C.gelu_new(torch.empty(4, 8, device="cuda"), torch.ones(4, 8, device="cuda"))
"""


def run_pytest(folder, *words, checkout=ROOT):
    """The findings are the inner run's to judge."""
    env = Machine(folder / "machine").env
    env["PYTHONPATH"] = env["PYTHONPATH"].replace(str(ROOT), str(checkout))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        f"--basetemp={folder / 'tmp'}",
        *words,
    ]
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)


def assert_all_pass(run):
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    assert re.search(r"\n\d+ passed(, \d+ deselected)?(, \d+ warnings?)? in ", run.stdout), (
        run.stdout
    )


@pytest.fixture
def checkout(tmp_path):
    """A copy to plant a fault in."""
    for name in ("raypool", "tests"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "checkout")
    (tmp_path / "checkout" / "build").symlink_to(ROOT / "build")  # with the compiled driver
    return tmp_path / "checkout"


def test_the_region_and_the_download_have_no_race(tmp_path):
    assert_all_pass(run_pytest(tmp_path, "-m", "cuda", REGION[:-2], DOWNLOAD[:-2]))


@pytest.mark.parametrize(("file", "wait", "test", "cause"), FAULTS, ids=[f[1] for f in FAULTS])
def test_a_missing_wait_fails_a_test(tmp_path, checkout, file, wait, test, cause):
    source = checkout / "raypool" / "device" / file
    assert source.read_text().count(wait) == 1
    source.write_text(source.read_text().replace(wait, "pass"))

    run = run_pytest(tmp_path, test, checkout=checkout)

    assert "1 failed" in run.stdout and re.search(cause, run.stdout), run.stdout


def test_a_kernel_that_did_not_run_fails_a_test(tmp_path, checkout):
    (checkout / "tests" / "test_planted.py").write_text(MISSING_KERNEL)
    run = run_pytest(tmp_path, "tests/test_planted.py", checkout=checkout)
    assert "1 failed" in run.stdout, run.stdout
    assert re.search("kernel did not run: .*gelu_new", run.stdout), run.stdout


@pytest.mark.extended
def test_every_cuda_test_passes(tmp_path):
    assert_all_pass(run_pytest(tmp_path, "-m", "cuda", "tests"))
