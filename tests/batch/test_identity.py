"""Which pools may go on with a job of answers, and when a job needs no pool."""

import pyarrow.parquet as pq
import pytest


@pytest.fixture
def run(echo, tmp_path):
    (table := tmp_path / "in.csv").write_text("prompt\none\ntwo\n")
    return lambda *flags, **options: echo.run(table, tmp_path / "out", *flags, **options)


def test_another_checkpoint_is_refused_even_with_the_same_tower(echo, run):
    run()
    echo.fingerprint = "3-fine-tune"
    assert "the model's weights" in run(status=1)


def test_weights_that_a_trainer_has_changed_are_refused(echo, run):
    run()
    echo.weights = "abc", {}
    assert "the checksum of trained weights changed" in run(status=1)


def test_an_adapter_that_was_loaded_anew_is_refused_only_if_the_job_may_use_it(echo, run, tmp_path):
    (bodies := tmp_path / "in.jsonl").write_text('{"body": {"messages": [{"content": "Hi"}]}}')
    for status, digest in enumerate("ab"):
        echo.weights = None, {"blue": digest}
        run()
        shown = echo.run(bodies, tmp_path / "bodies", status=status)
    assert "the adapter blue changed" in shown


def test_an_update_during_a_run_stops_it_before_the_new_weights_answer(echo, run, tmp_path):
    echo.after_row = lambda: setattr(echo, "weights", ("abc", {}))
    assert "the checksum of trained weights changed" in run(status=1)
    assert pq.read_table(tmp_path / "out")["text"].to_pylist() == ["one"]


def test_a_finished_job_starts_a_pool_only_to_check_another_config(echo, run, tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "model.safetensors").write_text("first")
    run(pool=[model])
    assert "2 of 2 rows" in run("--set", "cache.max_size=1GiB", pool=[model]) and echo.starts == 1

    (model / "model.safetensors").write_text("fine-tuned")
    echo.fingerprint = "3-fine-tune"
    assert "the model's weights" in run(pool=[model], status=1)
