import json
import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

from raypool.bench import report
from tests.support.servers import ROOT

RESULTS = {
    "waiting": {
        "stock": [{"first_token_s": seconds} for seconds in (9, 8, 100)],
        "raypool": [{"first_token_s": seconds} for seconds in (3, 1, 4)],
    },
    "working": {"stock": [{"per_second": 4}], "raypool": [{"per_second": 2}]},
    "half done": {"stock": [{"per_second": 1}]},
}
ABOUT = {"model": "m", "answers_equal": 6, "answers_compared": 7}


def test_a_ratio_is_of_medians_and_above_one_where_raypool_is_better():
    rows = [(r.workload, r.system, r.median, r.raypool_is) for r in report.rows_of(RESULTS)]
    assert rows == [
        ("waiting", "stock", 9, 3),
        ("waiting", "raypool", 3, 1),
        ("working", "stock", 4, 0.5),
        ("working", "raypool", 2, 1),
    ]


def test_a_narrow_terminal_cuts_no_figure(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "30")
    report.show(report.rows_of(RESULTS))
    assert "waiting first_token_s stock 9 8 to 100 3.00x" in " ".join(
        capsys.readouterr().out.split()
    )


def test_the_json_has_every_run_and_the_chart_is_drawn(tmp_path):
    report.write(tmp_path, report.rows_of(RESULTS), ABOUT)
    written = json.loads((tmp_path / "results.json").read_text())
    assert written["results"][0]["runs"] == [9, 8, 100] and written["machine"]["cores"] >= 1
    with Image.open(tmp_path / "chart.png") as chart:
        assert len(chart.getcolors(1 << 16)) > 2


def test_the_summary_chart_has_the_ratios_of_the_readme_and_of_the_performance_page():
    chart = report.summary_chart(report.read_rows(ROOT / "docs" / "performance.json"))
    drawn = [text.get_text() for text in chart.axes[0].texts]
    assert len(drawn) == 9
    for page in ("README.md", "docs/performance.md"):
        lines = (ROOT / page).read_text().splitlines()
        table = "\n".join(line for line in lines if line.startswith("|"))
        assert re.findall(r"\b\d+\.\d+x", table)[: len(drawn)] == drawn


@pytest.mark.slow
def test_the_notebook_plots_each_figure_of_the_json(tmp_path):
    (tmp_path / "bench").mkdir()
    report.write(tmp_path / "bench", report.rows_of(RESULTS), ABOUT)
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    notebook = nbformat.read(folder / "performance.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    assert "6 of 7 answers" in str(outputs)
