"""A job accounts for every input, and running it again does only what is new."""

import contextlib
import errno
import json
import os
import shutil
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypool.batch import cell_files
from raypool.storage.files import Location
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


def by_row(folder, in_input=True):
    """The text or the error of each row that is, or is not, in the input, by its file and id."""
    rows = pq.read_table(folder).to_pylist()
    assert len({(row["source_file"], row["id"]) for row in rows}) == len(rows)
    wanted = (row for row in rows if row["in_input"] == in_input)
    return {(row["source_file"], row["id"]): row["error"] or row["text"] for row in wanted}


def stored(folder, in_input=True):
    return {id: text for (_, id), text in by_row(folder, in_input).items()}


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
    assert "2 rows had changed" in shown and "also keeps 1 rows that are no longer" in shown
    assert [*stored(out)] == [f"{name}.png" for name in "bcdea"]
    echo.run(folder, out, *ASK, "--retry-errors")
    assert echo.asked == ["bad 2 ?"] and stored(out, in_input=False) == {"f.png": "two ?"}


def test_a_row_is_done_wherever_it_stands_in_its_table(echo, tmp_path):
    path, out = save(tmp_path / "a.csv", table((1, "one"), (2, "a, b"))), tmp_path / "out"
    echo.run(path, out)
    echo.run(save(path, table((3, "three"), (2, "two"), (1, "one"))), out)
    assert echo.asked == ["three", "two"]
    assert [*stored(out).items()] == [("1", "one"), ("2", "two"), ("3", "three")]


def test_an_id_may_repeat_within_a_table(echo, tmp_path):
    path, out = save(tmp_path / "a.csv", table((1, "a"), (1, "b"), (1, "b"))), tmp_path / "out"
    echo.run(path, out)
    echo.run(save(path, table((1, "b"), (1, "b"))), out)
    rows = pd.read_parquet(out)
    assert not echo.asked and [*rows.text] == [*"abb"] and [*rows.in_input] == [False, True, True]


@pytest.mark.parametrize("narrowed", [None, "days/tuesday.csv", "*/t*.csv", "days"])
def test_tables_that_share_ids_keep_each_others_answers(echo, tmp_path, narrowed):
    folder, out = tmp_path / "in", tmp_path / "out"
    monday = save(folder / "tuesday.csv", table((1, "m1"), (2, "m2")))
    save(folder / "days" / "tuesday.csv", table((1, "t1"), (2, "t2")))
    echo.run(folder, out)
    if not narrowed:
        monday.rename(tmp_path / "away.csv")
    assert "also keeps 2 rows" in echo.run(folder / (narrowed or ""), out) and not echo.asked
    assert (stored(out), stored(out, False)) == ({"1": "t1", "2": "t2"}, {"1": "m1", "2": "m2"})

    save(monday, table((1, "m1"), (2, "m2")))
    assert "also keeps" not in echo.run(folder, out) and not echo.asked and len(by_row(out)) == 4


def test_a_half_copied_table_loses_nothing_until_the_output_is_pruned(echo, tmp_path):
    rows, out = [(n, f"row {n}") for n in range(100)], tmp_path / "out"
    echo.run(path := save(tmp_path / "a.csv", table(*rows)), out)
    assert "also keeps 97 rows" in echo.run(save(path, table(*rows[:3])), out)
    assert "100 of 100 rows" in echo.run(save(path, table(*rows)), out) and not echo.asked
    assert "Pruned 90 rows" in echo.run(save(path, table(*rows[:10])), out, "--prune")
    assert [*pd.read_parquet(out).text] == [text for _, text in rows[:10]]


def test_a_renamed_file_is_new_and_a_copied_folder_is_not(echo, tmp_path):
    path, out = save(tmp_path / "in" / "a.png", "one"), tmp_path / "out"
    echo.run(path.parent, out, *ASK)
    path.rename(path.with_name("b.png"))
    echo.run(path.parent, out, *ASK)
    assert (stored(out), stored(out, False)) == ({"b.png": "one ?"}, {"a.png": "one ?"})
    shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copy)
    assert "This run: 0 rows" in echo.run(tmp_path / "copy", out, *ASK)


def test_an_image_behind_a_table_is_read_again_only_once_it_is_touched(echo, tmp_path, monkeypatch):
    def run():
        hashed.clear()
        echo.run(path, out, *ASK)
        return echo.asked, hashed

    image, other = save(tmp_path / "in" / "a.png", "one"), tmp_path / "elsewhere.png"
    path, out = save(image.with_name("t.csv"), f"id,image\n1,a.png\n2,{other}"), tmp_path / "out"
    hashed, hash_of = [], cell_files._hash_of_file
    monkeypatch.setattr(
        cell_files, "_hash_of_file", lambda at, stamp: hashed.append(at.name) or hash_of(at, stamp)
    )
    run()
    assert run() == ([], []) and "does not exist" in stored(out)["2"]
    save(image, "one")
    assert run() == ([], ["a.png"]) and run() == ([], [])
    save(image, "eno")
    save(other, "late")
    assert run()[0] == ["eno ?", "late ?"]
    image.unlink()
    assert run() == ([], []) and stored(out) == {"1": "eno ?", "2": "late ?"}


def test_answers_that_were_cut_short_are_done_again_alone_with_a_higher_limit(echo, tmp_path):
    path, out = save(tmp_path / "a.csv", table((1, "one"), (2, "long"))), tmp_path / "out"
    assert "--retry-cut" in echo.run(path, out, "--max-tokens", 10)
    for flags in (["--max-tokens", 100], ["--max-tokens", 5, "--retry-cut"]):
        assert "the sampling parameters changed" in echo.run(path, out, *flags, status=1)
    assert "1 answers were cut" not in echo.run(path, out, "--max-tokens", 100, "--retry-cut")
    assert echo.asked == ["long"] and [*pd.read_parquet(out).finish_reason] == ["stop"] * 2
    assert "This run: 0 rows" in echo.run(path, out, "--max-tokens", 100)


def test_a_cut_answer_outlives_a_failure_to_make_it_longer(echo, tmp_path):
    echo.run(
        path := save(tmp_path / "a.csv", table((1, "long"))), tmp_path / "o", "--max-tokens", 1
    )
    shown = echo.run(path, tmp_path / "o", "--max-tokens", 9999, "--retry-cut")
    assert (
        "its new try failed: long" in shown and pd.read_parquet(tmp_path / "o").error.isna().all()
    )
    assert "This run: 0 rows" in echo.run(path, tmp_path / "o", "--max-tokens", 1)
    assert "were cut" not in echo.run(path, tmp_path / "o", "--max-tokens", 500, "--retry-cut")


def test_a_cut_answer_gives_way_only_to_a_longer_one_or_to_a_changed_row(echo, tmp_path):
    def run(limit):
        echo.run(image, tmp_path / "o", *ASK, "--max-tokens", limit, "--retry-cut")
        return pq.read_table(tmp_path / "o").to_pylist()[0]

    image = save(tmp_path / "a.png", "long")
    assert [run(limit)["completion_tokens"] for limit in (5, 50, 5)] == [5, 50, 50]
    os.truncate(image, 600 << 20)
    assert (row := run(50))["in_input"] and "media.max" in row["error"]


def test_a_table_that_is_cut_within_a_cell_replaces_no_answer(echo, tmp_path):
    whole, out = table((1, "one"), (2, "two words"), (3, "three")), tmp_path / "out"
    echo.run(path := save(tmp_path / "a.csv", whole), out)
    echo.run(save(path, whole[: whole.index(" words")]), out)
    assert "Pruned 1 rows" in echo.run(save(path, whole), out, "--prune") and not echo.asked
    assert "1 rows had changed" in echo.run(save(path, whole.replace("three\n", "last")), out)
    assert stored(out) == {"1": "one", "2": "two words", "3": "last"} and not stored(out, False)


@pytest.mark.parametrize("body", ['{"messages": [{"role": "admin", "content": "x"}]}', '{"a": 1}'])
def test_text_in_a_body_column_does_not_take_the_place_of_a_rows_question(echo, tmp_path, body):
    save(tmp_path / "a.png", "cat")
    rows = {"prompt": ["Hi", None], "image": [None, "a.png"], "body": [body] * 2}
    pd.DataFrame(rows).to_csv(path := tmp_path / "a.csv", index=False)
    echo.run(path, tmp_path / "out", *ASK)
    assert echo.asked == ["Hi", "cat ?"]


def test_an_adapter_that_is_loaded_during_a_run_must_stay_the_same(echo, tmp_path):
    def run(rows, status=0):
        path = save(tmp_path / "a.csv", table(*((n, n) for n in range(rows))))
        return echo.run(path, tmp_path / "out", "--params", '{"model": "blue"}', status=status)

    echo.after_row = lambda: setattr(echo, "weights", (None, {"blue": "first"}))
    run(2)
    echo.weights = None, {"blue": "second"}
    assert "the adapter blue changed" in run(3, status=1)


def test_a_row_that_a_pause_aborts_is_asked_again(echo, tmp_path, monkeypatch):
    async def chat_async(*args, chat=echo.chat_async, **params):
        answer = await chat(*args, **params)
        answer.choices[0].finish_reason = "abort" if len(echo.asked) == 1 else "stop"
        return answer

    monkeypatch.setattr("raypool.data._PAUSE_POLL_S", 0)
    echo.chat_async = chat_async
    echo.run(save(tmp_path / "a.csv", table((1, "one"))), out := tmp_path / "out")
    assert echo.asked == ["one"] * 2 and [*pd.read_parquet(out).finish_reason] == ["stop"]


def test_progress_moves_with_the_rows_before_any_file_is_written(echo, tmp_path, monkeypatch):
    monkeypatch.setattr("raypool.batch.progress._LINE_EVERY_S", 0)
    shown = echo.run(save(tmp_path / "a.csv", table(*enumerate("abc"))), tmp_path / "out")
    assert all(f"{done}/3 rows" in shown for done in (1, 2, 3))


def test_a_table_that_is_saved_with_other_columns_or_cut_in_a_line_keeps_its_answers(
    echo, tmp_path
):
    path, out = save(tmp_path / "a.csv", table((1, "one"), (2, "two"))), tmp_path / "out"
    echo.run(path, out)
    echo.run(save(path, "Prompt;notes;ID;\none;x;1;\ntwo;y;2;\n"), out)
    assert not echo.asked
    assert "1 with errors" in echo.run(save(path, "id,prompt\n1,one\n2"), out)
    assert "2 of 2 rows" in echo.run(save(path, table((1, "one"), (2, "two"))), out, "--prune")
    assert not echo.asked and stored(out) == {"1": "one", "2": "two"}


def test_an_image_beside_a_tables_folder_moves_with_it(echo, tmp_path):
    save(tmp_path / "old" / "img" / "a.png", "cat")
    echo.run(save(tmp_path / "old" / "t" / "a.csv", "image\n../img/a.png"), tmp_path / "o", *ASK)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    echo.run(moved / "t" / "a.csv", tmp_path / "o", *ASK)
    save(moved / "img" / "a.png", "dog")
    echo.run(moved / "t" / "a.csv", tmp_path / "o", *ASK)
    assert stored(tmp_path / "o") == {"a.csv:1": "dog ?"}


def test_an_old_answer_is_marked_until_it_is_replaced(echo, tmp_path):
    def die():
        raise Killed

    echo.run(path := save(tmp_path / "a.csv", table((1, "a"), (2, "b"))), out := tmp_path / "out")
    echo.after_row = die
    with pytest.raises(Killed):
        echo.run(save(path, table((1, "c"), (2, "d"))), out)
    assert (stored(out), stored(out, False)) == ({"1": "c"}, {"2": "b"})


def test_ctrl_c_saves_the_rows_that_are_done_and_says_how_to_resume(echo, tmp_path):
    def interrupt():
        if len(echo.asked) == 3:
            raise KeyboardInterrupt

    path, out = save(tmp_path / "a.csv", table(*((n, n) for n in range(6)))), tmp_path / "out"
    echo.after_row = interrupt
    shown = echo.run(path, out, status=130)
    assert "3 of 6 rows are in" in shown and "run the same command again" in shown
    echo.after_row = lambda: None
    echo.run(path, out)
    assert echo.asked == [*"345"] and [*stored(out)] == [*"012345"]


def test_a_kept_column_may_have_the_name_of_a_mark(echo, tmp_path):
    path = save(tmp_path / "a.csv", "prompt,source_file\none,mine\n")
    for _ in range(2):
        echo.run(path, tmp_path / "out", "--keep", "source_file")
    (row,) = pq.read_table(tmp_path / "out").to_pylist()
    assert (row["source_file"], row["_source_file"], row["in_input"]) == ("mine", "a.csv", True)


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
    rows = [(n, f"{n} {'x' * 600_000}") for n in range(16)]  # more than a block holds
    path = save(tmp_path / "tables" / "a.csv", table(*rows))
    echo.after_row = lambda: len(echo.asked) == 1 and save(path, table(*reversed(rows)))
    assert "a.csv has changed since" in echo.run(path.parent, out := tmp_path / "out", status=1)
    assert [*stored(out).items()] == [(str(n), text) for n, text in rows[:7]]

    folder = tmp_path / "in"
    for number in range(32):
        save(folder / f"b{number:02}.png", "one")
    echo.after_row = lambda: save(folder / "a.png", "new")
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


NAMES = st.sampled_from(["a", "b", "c", "d/e", "d/f", "g"])
WORDS = st.sampled_from(["one", "two", "bad", "long"])
ROWS = st.lists(
    st.tuples(st.integers(0, 9), WORDS), min_size=1, max_size=7, unique_by=lambda r: r[0]
)
EDITS = st.dictionaries(NAMES, st.none() | st.just("moved") | ROWS, max_size=4)
HOW = st.sampled_from(["whole", "killed", "disk full", "meanwhile", "two at once"])
RUNS = st.lists(st.tuples(EDITS, HOW, EDITS, st.booleans()), max_size=4)


@settings(max_examples=60)
@given(st.booleans(), RUNS, st.integers(1, 3), st.randoms())
def test_whatever_happens_no_row_is_lost_and_each_input_row_ends_with_its_own_answer(
    echo_pool, is_images, runs, size, random
):
    """All the tables draw their ids from the same ten."""
    echo, rows_of, paths, ever_stored = echo_pool(), {}, {}, set()

    def edit(edits):
        for name, rows in edits.items():
            path = paths.setdefault(name, folder / f"{name}.{'png' if is_images else 'csv'}")
            if rows == "moved":
                if path.exists():
                    paths[name] = path.rename(folder / f"{path.stem}_{path.suffix}")
            elif rows is None:
                path.unlink(missing_ok=True)
                rows_of.pop(name, None)
            else:
                rows_of[name] = rows
                save(path, rows[0][1] if is_images else table(*rows))

    def expected():
        for name, rows in rows_of.items():
            file = str(paths[name].relative_to(folder))
            if is_images:
                yield (file, file), f"{rows[0][1]} ?"
            else:
                yield from (((file, str(id)), word) for id, word in rows)

    def fail_writes(patch, error):
        """From some write on, each stops half-way."""
        write, left = Location.write, iter(range(random.randrange(4)))

        def half(pieces):
            yield bytes(next(iter(pieces())))[:99]
            raise error

        def failing(at, pieces):
            write(at, pieces if next(left, None) is not None else lambda: half(pieces))

        patch.setattr(Location, "write", failing)

    def start_another():
        echo.after_row = lambda: None
        assert "another job is writing" in echo.run(folder, out, *flags, status=1)

    def check_nothing_is_lost():
        held = by_row(out).keys() | by_row(out, False).keys() if any(out.glob("part*")) else set()
        assert held >= ever_stored
        ever_stored.update(held)

    with TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "in"), Path(scratch, "out")
        flags = (*ASK, "--rows-per-file", size)
        edit({"stays": [(0, "one")]})
        save(folder / "notes.txt", "")
        echo.order = lambda rows: random.sample(rows := [*rows], len(rows))
        for before, how, meanwhile, retries in runs:
            edit(before)
            actions = {"two at once": start_another, "meanwhile": lambda e=meanwhile: edit(e)}
            echo.after_row = actions.get(how, lambda: None)
            with contextlib.suppress(Killed), pytest.MonkeyPatch.context() as patch:
                if how in ("killed", "disk full"):
                    fail_writes(patch, Killed if how == "killed" else OSError(errno.ENOSPC, "full"))
                echo.run(folder, out, *flags, *["--retry-errors"] * retries, status=None)
            check_nothing_is_lost()
        echo.after_row = lambda: None

        shown, current = echo.run(folder, out, *flags), dict(expected())

        check_nothing_is_lost()
        assert by_row(out) == current
        bad, long = (sum(word in text for text in current.values()) for word in ("bad", "long"))
        assert f"{len(current)} of {len(current)} rows are in {out}, {bad} with errors" in shown
        assert (f"{long} answers were cut" in shown) == bool(long)
        assert "Skipped 1 file, 'notes.txt'" in shown
        gone = len(by_row(out, False))
        assert (f"also keeps {gone} rows" in shown) == bool(gone)
        shown = echo.run(folder, out, *flags, "--prune")
        assert f"Pruned {gone} rows" in shown and not echo.asked
        assert (by_row(out), by_row(out, False)) == (current, {})
