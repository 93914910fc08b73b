"""Folders of tables' answers in formats 1 and 2, as those releases wrote them."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from raypool.batch.output import Output
from tests.batch.conftest import Killed
from tests.batch.test_growing import by_row, save, table
from tests.support.jobs import without_marks
from tests.support.released import FORMAT_1, FORMAT_2

MONDAY = table((1, "one"), (2, "bad"), (3, "three"))
TUESDAY = table((1, "four"))


@pytest.fixture(params=[FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def released(request):
    return request.param


@pytest.fixture
def folders(released, tmp_path):
    save(tmp_path / "in" / "monday.csv", MONDAY)
    save(tmp_path / "in" / "tuesday.csv", TUESDAY)
    return tmp_path / "in", shutil.copytree(released / "tables", tmp_path / "out")


def test_every_row_is_kept_and_learns_its_file(echo, folders, released):
    folder, out = folders
    save(folder / "sunday.csv", table((1, "five")))
    assert "5 of 5 rows" in echo.run(folder, out) and echo.asked == ["five"]
    rows = pq.read_table(out).to_pylist()
    assert without_marks(rows[:4]) == pq.read_table(released / "tables").to_pylist()
    assert [row["source_file"][:3] for row in rows] == ["mon", "mon", "mon", "tue", "sun"]
    assert json.loads((out / "_job.json").read_text())["format version"] == "4"

    save(folder / "monday.csv", table((3, "three"), (2, "bad"), (1, "changed")))
    (folder / "tuesday.csv").unlink()
    echo.run(folder, out)
    assert echo.asked == ["changed"] and by_row(out, False) == {("tuesday.csv", "1"): "four"}


def test_a_conversion_that_is_killed_goes_on_in_the_next_run(echo, folders, monkeypatch):
    def write_one(*args, write=Output.write):
        write(*args)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Output, "write", write_one)
        echo.run(*folders)
    assert len(pq.read_table(folders[1])) == 4
    assert "4 of 4 rows" in echo.run(*folders) and not echo.asked and len(by_row(folders[1])) == 4


def test_a_table_that_changed_before_the_conversion(echo, folders, released):
    folder, out = folders
    echo.run(folder, shutil.copytree(out, out.with_name("copy")))
    manifest = json.loads((out / "_job.json").read_text())
    if released == FORMAT_2:
        (out / "_job.json").write_text(json.dumps(manifest | {"input": str(folder)}))
    save(folder / "tuesday.csv", table((1, "changed")))
    if released == FORMAT_1:
        assert "the tables that it began with" in echo.run(folder, out, status=1)
    else:
        assert "1 rows had changed" in echo.run(folder, out) and echo.asked == ["changed"]


def test_a_part_that_was_cut_short_and_a_row_that_a_pause_aborted_are_done_again(echo, folders):
    folder, out = folders
    first, _, last = sorted(out.glob("*.parquet"))
    last.write_bytes(last.read_bytes()[:-9])
    rows = pq.read_table(first)
    column = rows.schema.get_field_index("finish_reason")
    pq.write_table(rows.set_column(column, "finish_reason", [["abort", None]]), first)
    save(folder / "tuesday.csv", TUESDAY)
    assert "4 of 4 rows" in echo.run(folder, out) and echo.asked == ["one", "four"]
    assert (out / f"_{last.name}.damaged").exists() and len(pq.read_table(out)) == 4
