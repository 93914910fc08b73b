import json
import os
import subprocess
import sys

import pytest
import torch

from raypool.encoders.measure import __main__ as command
from raypool.encoders.measure.towers import _Qwen
from tests.support.towers import save

pytestmark = pytest.mark.slow

ABSENT = ["ray", "vllm", "pydantic", "blake3", "pillow_heif", "pybase64", "aiohttp"]
PROGRAM = (
    f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); "
    "runpy.run_module('raypool.encoders.measure', run_name='__main__')"
)


def measure(*words, **env):
    """As on a box with only torch and transformers, and no network."""
    words = [sys.executable, "-c", PROGRAM, *words, "--seconds", "0.05"]
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | env
    result = subprocess.run(words, capture_output=True, text=True, check=False, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_section_is_measured_and_written(device, tmp_path):
    # Compiling would take a minute. The next test does it.
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1"}
    output = tmp_path / "figures.json"
    measure("random-tiny", "--output", output, **(on_cpu if device.type == "cpu" else {}))

    report = json.loads(output.read_text())
    tables = {table["section"]: table["rows"] for table in report["tables"]}
    assert ("CPU" in report["device"]) == (device.type == "cpu")
    assert [(row["bucket"], row["images"]) for row in tables["graphs"]] == [(8, 1), (16, 2)]
    spreads = [
        *(row[way] for row in tables["graphs"] for way in ("graphed/s", "transformers/s")),
        *(row["ms"] for row in tables["copies"]),
        tables["delivery"][0]["pinned, overlapped/s"],
    ]
    assert all(0 < each["least"] <= each["median"] <= each["most"] for each in spreads)
    exact, half, brain = (row["against float32"] for row in tables["rounding"])
    assert exact == 0 < half < brain < min(row["stale pixels"] for row in tables["rounding"])
    ran = [(bool(row["steps/s"]), bool(row["images/s"])) for row in tables["sharing"]]
    assert ran == [(True, False), (False, True), *[(True, True)] * 4]


@pytest.mark.extended
def test_a_named_model_gets_a_table_of_its_buckets(tmp_path):
    save("siglip", tmp_path)
    lines = measure(tmp_path, "--tiles", "2", "4").splitlines()
    table = [[*map(float, line.split())] for line in lines[2:]]
    assert [row[:2] for row in table] == [[32, 2], [64, 4]]
    assert all(error < 5e-2 and graphed > 0 and eager > 0 for *_, error, graphed, eager in table)


def test_rows_unlike_transformers_fail_the_command_and_what_came_before_is_kept(
    monkeypatch, tmp_path
):
    output = tmp_path / "figures.json"
    monkeypatch.setattr(sys, "argv", ["measure", "random-tiny", "--output", str(output)])
    monkeypatch.setattr(torch, "compile", lambda forward: forward)
    monkeypatch.setattr(_Qwen, "stock", lambda tower, tiles: tower(tiles).roll(1, dims=1))

    with pytest.raises(SystemExit, match="differs from eager"):
        command.main()

    report = json.loads(output.read_text())
    assert "differs from eager" in report["error"]
    assert [table["section"] for table in report["tables"]] == ["rounding"]
