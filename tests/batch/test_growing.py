"""A job accounts for every input, and running it again does only what is new."""

import contextlib
import json
import os
import re
import shutil
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batch.conftest import Killed

ASK = ("--prompt", "?")
_SECONDS = count(2_000_000_000)


def save(path, text):
    """Each at a later time, however coarse the disk's clock is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (now := next(_SECONDS), now))
    return path


def table(*rows):
    return "id,prompt\n" + "".join(f"{id},{prompt}\n" for id, prompt in rows)


def stored(folder):
    rows = pq.read_table(folder).to_pylist()
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row["error"] or row["text"] for row in rows}


def test_only_new_changed_and_failed_images_run_again(echo, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    for name, text in {"b": "one", "c": "bad", "d": "bad 2", "e": "long", "f": "two"}.items():
        save(folder / f"{name}.png", text)
    shown = echo.run(folder, out, *ASK)
    assert "5 of 5 rows" in shown and "2 with errors" in shown and "1 answers were cut" in shown

    save(folder / "a.png", "new")
    save(folder / "b.png", "eno")  # of the same size
    save(folder / "c.png", "mended")
    save(folder / "e.png", "long")  # only its time has changed
    (folder / "f.png").unlink()
    shown = echo.run(folder, out, *ASK)

    assert sorted(echo.asked) == ["eno ?", "mended ?", "new ?"]
    assert "5 of 5 rows" in shown and "1 with errors" in shown and "This run: 3 rows" in shown
    assert "also keeps 1 rows of files that have left" in shown
    assert [*stored(out)] == [f"{name}.png" for name in "bcdefa"]
    echo.run(folder, out, *ASK, "--retry-errors")
    assert echo.asked == ["bad 2 ?"] and stored(out)["f.png"] == "two ?"


def test_a_table_given_alone_may_change_only_with_the_flag(echo, tmp_path):
    path, out = save(tmp_path / "a.csv", table((1, "one"), (2, "a, b"))), tmp_path / "out"
    echo.run(path, out)
    save(path, table((1, "one"), (2, "two"), (3, "three")))
    assert "the input changed: a.csv differs" in echo.run(path, out, status=1)
    echo.run(path, out, "--retry-errors")
    assert echo.asked == ["two", "three"] and [*stored(out)] == ["1", "2", "3"]


def test_a_renamed_table_and_a_copied_folder_are_not_done_again(echo, tmp_path):
    path, out = save(tmp_path / "in" / "a.csv", table((1, "one"))), tmp_path / "out"
    echo.run(path.parent, out)
    path.rename(path.with_name("b.csv"))
    shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copy)
    for folder in (path.parent, tmp_path / "copy"):
        assert "This run: 0 rows" in echo.run(folder, out)
    save(tmp_path / "copy" / "b.csv", table((1, "edited")))
    echo.run(tmp_path / "copy", out)
    assert stored(out) == {"1": "edited"}


def test_a_table_that_takes_over_anothers_ids_replaces_their_rows(echo, tmp_path):
    folder, out, flags = tmp_path / "in", tmp_path / "out", ("--rows-per-file", 2)
    old = table((1, "one"), (2, "two"), (3, "three"), (4, "four"))
    echo.run(save(folder / "a.csv", old).parent, out, *flags)
    (folder / "a.csv").unlink()
    save(folder / "a_v2.csv", table((1, "new"), (2, "two"), (3, "new")))
    assert "also keeps 1 rows" in echo.run(folder, out, *flags)
    assert stored(out) == {"1": "new", "2": "two", "3": "new", "4": "four"}

    (folder / "a_v2.csv").unlink()
    assert "also keeps" not in echo.run(save(folder / "a.csv", old).parent, out, *flags)
    assert stored(out) == {"1": "one", "2": "two", "3": "three", "4": "four"}


def test_default_ids_follow_a_renamed_table(echo, tmp_path):
    path, out = save(tmp_path / "in" / "today.csv", "prompt\none\n"), tmp_path / "out"
    echo.run(path.parent, out)
    path.rename(path.with_name("monday.csv"))
    echo.run(path.parent, out)
    echo.run(save(path, "prompt\ntwo\n").parent, out)
    assert echo.asked == ["two"] and stored(out) == {"monday.csv:1": "one", "today.csv:1": "two"}


def test_a_table_that_is_emptied_keeps_its_rows_and_one_that_shrinks_says_so(echo, tmp_path):
    path, out = save(tmp_path / "in" / "a.csv", table((1, "one"), (2, "two"))), tmp_path / "out"
    echo.run(save(path.with_name("b.csv"), table((3, "three"))).parent, out)
    assert "keeps 2 rows" in echo.run(save(path, "").parent, out)
    assert "no longer has 1 rows" in echo.run(save(path, table((1, "one"))).parent, out)
    assert [*stored(out)] == ["1", "3"]


def test_the_same_relative_path_from_another_folder_is_other_input(echo, tmp_path, monkeypatch):
    for status, name in enumerate(("cats", "dogs")):
        monkeypatch.chdir(save(tmp_path / name / "in" / "1.png", name).parents[1])
        echo.run("in", tmp_path / "out", *ASK, status=status)
    assert stored(tmp_path / "out") == {"1.png": "cats ?"}


@pytest.mark.parametrize("other", ["b/1.png", "b/2.png", "b/1.csv"])
def test_another_jobs_input_replaces_nothing(echo, tmp_path, other):
    echo.run(save(tmp_path / "a" / "1.png", "one").parent, out := tmp_path / "out", *ASK)
    folder = save(tmp_path / other, table((1, "other"))).parent
    assert "the input changed" in echo.run(folder, out, *ASK, "--retry-errors", status=1)
    assert stored(out) == {"1.png": "one ?"}


def test_a_table_that_is_sorted_meanwhile_stops_the_job_and_a_new_photo_waits(echo, tmp_path):
    rows = [(n, "x" * 100_000) for n in range(32)]  # more than a reader's buffer holds
    path = save(tmp_path / "tables" / "a.csv", table(*rows))
    echo.after_part = lambda: save(path, table(*reversed(rows)))
    assert "a.csv has changed since" in echo.run(path.parent, out := tmp_path / "out", status=1)
    assert len(stored(out)) == 8

    folder = tmp_path / "in"
    for number in range(32):
        save(folder / f"b{number:02}.png", "one")
    echo.after_part = lambda: save(folder / "a.png", "new")
    assert "32 of 32 rows" in echo.run(folder, out := tmp_path / "photos", *ASK)
    assert len(stored(out)) == 32


def test_a_kept_column_keeps_its_type_as_the_folder_grows(echo, tmp_path):
    def run(name, status=0, **cells):
        folder = save(
            tmp_path / "in" / f"{name}.jsonl", json.dumps({"prompt": "Hi", **cells})
        ).parent
        return echo.run(folder, tmp_path / "out", "--keep", "a", "--keep", "b", status=status)

    run("1", a=None, b=0.5)
    run("2", a=3, b=1)
    kept = pq.read_table(tmp_path / "out", columns=["a", "b"]).to_pydict()
    assert kept == {"a": [None, "3"], "b": [0.5, 1.0]}
    assert "--keep b: the output holds it as double" in run("3", status=1, a=1, b="text")


# What commit 86d8c6c makes of the two inputs below.
TABLES_DIGEST = "fa2881d72111cb54e04b203950ae75551064ceac7bcc71ce2fa250ae843c74e8"
IMAGES_DIGEST = "7f019f44acce158e9413d0b06cadbb8806e2cb3b64ff2cb6a71b0bd1e98207c9"


def as_format_1(out, input_digest):
    """Strips a folder of all that format 1 lacked."""
    manifest = json.loads((out / "_job.json").read_text())
    manifest |= {"format version": "1", "input": input_digest, "rows per file": 2}
    (out / "_job.json").write_text(json.dumps(manifest))
    for part in out.glob("*.parquet"):
        rows = pq.read_table(part)
        stamp = rows.schema.metadata | {b"raypool.format_version": b"1"}
        del stamp[b"raypool.origin"]
        pq.write_table(rows.replace_schema_metadata(stamp), part)
    return {part: part.read_bytes() for part in out.glob("*.parquet")}


def test_tables_of_format_1_grow(echo, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    save(folder / "b.csv", table((1, "one"), (2, "bad"), (3, "three")))
    save(folder / "d.csv", table((4, "four")))
    echo.run(folder, out, "--rows-per-file", 2)
    parts = as_format_1(out, TABLES_DIGEST)

    save(folder / "c.csv", table((5, "five")))
    save(folder / "d.csv", table((4, "changed")))
    assert "the tables that it began with" in echo.run(folder, out, status=1)
    save(folder / "d.csv", table((4, "four")))
    assert "5 of 5 rows" in echo.run(folder, out) and echo.asked == ["five"]
    assert all(part.read_bytes() == content for part, content in parts.items())
    save(folder / "d.csv", table((4, "changed")))
    echo.run(folder, out, "--retry-errors")
    assert echo.asked == ["bad", "changed"] and len(stored(out)) == 5


def test_format_1_takes_no_older_images_of_the_same_names_for_its_own(echo, tmp_path):
    for name in "bcd":
        os.utime(save(tmp_path / "in" / f"{name}.png", "of another size"), (0, 0))
    echo.run(tmp_path / "in", out := tmp_path / "out", *ASK, "--rows-per-file", 2)
    as_format_1(out, IMAGES_DIGEST)
    assert "the input changed" in echo.run(tmp_path / "in", out, *ASK, status=1)


@pytest.mark.parametrize("change", ["added", "repaired"])
def test_images_of_format_1_grow(echo, tmp_path, change):
    folder, out = tmp_path / "in", tmp_path / "out"
    for name, text in {"b": "one", "c": "bad", "d": "three"}.items():
        path = save(folder / f"{name}.png", text)
        if change == "repaired":
            os.utime(path, (0, 0))  # older than their rows. The others are as new as copies.
    echo.run(folder, out, *ASK, "--rows-per-file", 2)
    as_format_1(out, IMAGES_DIGEST)

    save(folder / ("a.png" if change == "added" else "c.png"), change)
    echo.run(folder, out, *ASK)
    assert echo.asked == [f"{change} ?"]
    save(folder / "b.png", "eno")
    echo.run(folder, out, *ASK)
    assert echo.asked == ["eno ?"] and len(stored(out)) == 3 + (change == "added")


NAMES = st.sampled_from(["a", "b", "c", "d/e", "d/f", "g"])
WORDS = st.sampled_from(["one", "two", "bad", "long"])
ROWS = st.lists(
    st.tuples(st.integers(0, 9), WORDS), min_size=1, max_size=7, unique_by=lambda r: r[0]
)
EDITS = st.dictionaries(NAMES, st.none() | st.just("renamed") | ROWS, max_size=4)
RUNS = st.tuples(
    EDITS, st.sampled_from(["whole", "killed", "torn", "meanwhile"]), EDITS, st.booleans()
)


@settings(max_examples=60)
@given(st.booleans(), st.lists(RUNS, max_size=4), st.integers(1, 3), st.randoms())
def test_whatever_happens_the_output_ends_with_one_current_row_for_each(
    echo_pool, is_images, runs, size, random
):
    echo, files, paths = echo_pool(), {}, {}

    def edit(edits):
        for name, rows in edits.items():
            path = paths.setdefault(name, folder / f"{name}.{'png' if is_images else 'csv'}")
            if rows == "renamed":
                if path.exists() and not is_images:
                    paths[name] = path.rename(path.with_stem(f"{path.stem}_"))
            elif rows is None:
                path.unlink(missing_ok=True)
                files.pop(name, None)
            elif is_images:
                files[name] = {f"{name}.png": f"{save(path, rows[0][1]).read_text()} ?"}
            else:
                files[name] = {f"{name}{n}": word for n, word in rows}
                save(path, table(*files[name].items()))

    def kill():
        if random.random() < 0.5:
            raise Killed

    with TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "in"), Path(scratch, "out")
        flags = (*ASK, "--rows-per-file", size)
        edit({"stays": [(0, "one")]})
        save(folder / "notes.txt", "")
        for before, how, meanwhile, retries in runs:
            edit(before)
            old = {*out.glob("*.parquet")}
            echo.order = list if how == "meanwhile" else lambda p: random.sample(p, len(p))
            actions = {"whole": lambda: None, "meanwhile": lambda edits=meanwhile: edit(edits)}
            echo.after_part = actions.get(how, kill)
            with contextlib.suppress(Killed):
                echo.run(folder, out, *flags, *["--retry-errors"] * retries, status=None)
            if how == "torn" and (new := sorted({*out.glob("*.parquet")} - old)):
                new[0].write_bytes(new[0].read_bytes()[:-9])
        echo.after_part = lambda: None

        shown, rows = echo.run(folder, out, *flags), stored(out)

        current = {id: text for each in files.values() for id, text in each.items()}
        assert {id: rows[id] for id in current} == current
        bad, long = (sum(word in text for text in current.values()) for word in ("bad", "long"))
        assert f"{len(current)} of {len(current)} rows are in {out}, {bad} with errors" in shown
        assert (f"{long} answers were cut" in shown) == bool(long)
        assert "Skipped 1 file, 'notes.txt'" in shown
        gone = int(found[1]) if (found := re.search(r"also keeps (\d+)", shown)) else 0
        assert len(rows) == len(current) + gone
        assert "This run: 0 rows" in echo.run(folder, out, *flags) and not echo.asked
