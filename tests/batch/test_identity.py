"""Which pools may go on with a job of answers."""

from dataclasses import replace

import pytest

from raypool.batch import job


@pytest.fixture
def resume_on(echo, tmp_path, monkeypatch):
    """Begins a job. Then runs it again on a pool that differs in these ways."""
    (table := tmp_path / "in.csv").write_text("prompt\none\n")
    echo.run(table, tmp_path / "out")
    first = job._open_pool()

    def resume_on(status, trained=None, **resolved):
        changed = type(first.resolved)(**vars(first.resolved) | resolved)
        other = replace(first, resolved=changed, trained=trained)
        monkeypatch.setattr(job, "_open_pool", lambda *_: other)
        return echo.run(table, tmp_path / "out", status=status)

    return resume_on


def test_another_checkpoint_is_refused_even_with_the_same_tower(resume_on):
    assert "the model's weights" in resume_on(1, fingerprint="3-fine-tune")
    assert "This run: 0 rows" in resume_on(0)


def test_weights_that_a_trainer_has_changed_are_refused(resume_on):
    assert "the checksum of trained weights changed" in resume_on(1, trained="abc")
