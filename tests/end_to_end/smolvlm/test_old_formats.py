"""The folders of formats 1 and 2 that `tests/support/released.py` describes, on a running pool."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from raypool.encoders.preload import find_stored
from raypool.protocol.keys import file_key
from tests.support.jobs import job_runner, without_marks
from tests.support.prompts import GREEDY, assert_same, user
from tests.support.released import FORMAT_1, FORMAT_2

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("released", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name),
]

ASK = "What is this?"
FIRST, SECOND = "part-00000-000000.parquet", "part-00000-000001.parquet"
OLD_FINGERPRINT = "50909f11a905c4b219db965309e1bf62ae42667b4d5c39cdbba200a5f4378973"


@pytest.fixture
def files(released):
    return [(released / "images" / f"{n}.png").read_bytes() for n in (1, 2)]


@pytest.fixture
def resume(released, pool, monkeypatch, tmp_path):
    def resume(command, *flags):
        """From its first file, whose rows must stay as they are. Returns the whole output."""
        shutil.copytree(released / command, out := tmp_path / command)
        (out / SECOND).unlink(missing_ok=True)
        run = job_runner(monkeypatch)
        words = command, released / "images", out, "--rows-per-file", 1, *flags
        shown = run(*words)
        assert "Resuming after 1 rows" in shown and "This run: 1 rows" in shown
        assert json.loads((out / "_job.json").read_text())["format version"] == "4"
        assert "This run: 0 rows" in run(*words)
        first = pq.read_table(out / FIRST).to_pylist()
        assert without_marks(first) == pq.read_table(released / command / FIRST).to_pylist()
        assert [(row["source_file"], row["in_input"]) for row in first] == [("1.png", True)]
        assert pq.read_schema(out / SECOND).equals(pq.read_schema(out / FIRST))
        return without_marks(pq.read_table(out).to_pylist())

    return resume


def test_answers_resume_to_what_the_release_wrote(resume, released):
    resumed = resume("batch", "--prompt", ASK, "--max-tokens", 8)
    assert resumed == pq.read_table(released / "batch").to_pylist()


def test_a_released_folder_grows(released, files, pool, monkeypatch, tmp_path):
    shutil.copytree(released / "batch", out := tmp_path / "out")
    shutil.copytree(released / "images", images := tmp_path / "images", copy_function=shutil.copy)
    (images / "0.png").write_bytes(files[1])
    shown = job_runner(monkeypatch)("batch", images, out, "--prompt", ASK, "--max-tokens", 8)
    *stored, added = without_marks(pq.read_table(out).to_pylist())
    assert "This run: 1 rows" in shown and stored == pq.read_table(released / "batch").to_pylist()
    assert added == stored[1] | {"id": "0.png"}


def test_answers_of_other_weights_do_not_resume(released, pool, monkeypatch, tmp_path):
    shutil.copytree(released / "batch", out := tmp_path / "out")
    manifest = (out / "_job.json").read_text().replace(OLD_FINGERPRINT, "0" * 64)
    (out / "_job.json").write_text(manifest)
    flags = "--prompt", ASK, "--max-tokens", 8
    shown = job_runner(monkeypatch)("batch", released / "images", out, *flags, status=1)
    assert "the model's weights" in shown and (out / "_job.json").read_text() == manifest


def test_embeddings_resume_under_their_old_keys_and_still_preload(resume, files, pool, tmp_path):
    stored = resume("embed")
    images = pool.encode(files, return_rows=True)
    assert [row["key"] for row in stored] == [file_key(OLD_FINGERPRINT, file) for file in files]
    assert images[0].key == stored[0]["key"]  # as the pool has preloaded it
    for row, image in zip(stored, images, strict=True):
        assert row["layout"]["tokens"] == [*image.layout.tokens]
        assert np.array_equal(np.array(row["rows"], np.float32), image.rows.numpy())

    resolved = pool._frontend.openai.info.resolved
    cache = resolved.config.cache.model_copy(update={"preload": (str(tmp_path / "embed"),)})
    config = resolved.config.model_copy(update={"cache": cache})
    old, new = sorted(find_stored(replace(resolved, config=config)).values(), key=lambda f: f.name)
    assert old.fingerprint == new.fingerprint == OLD_FINGERPRINT
    assert old.provenance is None and [*new.provenance.measurement.probes] == ["image"]


def test_preloaded_embeddings_answer_as_stock_without_a_decode(server, stock, files):
    messages, before = [user(files[0], ASK)], server.stats()
    assert_same(server.chat(messages, **GREEDY), stock(messages))
    assert all(server.stats()[n] == before[n] for n in ("images_decoded", "images_encoded"))
