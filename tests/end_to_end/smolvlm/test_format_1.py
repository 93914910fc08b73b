"""Folders that commit 86d8c6c wrote. The embed job was stopped after its first image.

raypool batch CONFIG --input images --output batch --rows-per-file 1 --prompt ... --max-tokens 8
raypool embed CONFIG --input images --output embed --rows-per-file 1
"""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.end_to_end.smolvlm.conftest import FORMAT_1
from tests.support.jobs import job_runner
from tests.support.prompts import GREEDY, assert_same, user

pytestmark = pytest.mark.slow

ASK = "What is this?"
FILES = [(FORMAT_1 / "images" / f"{n}.png").read_bytes() for n in (1, 2)]
FIRST, SECOND = "part-00000-000000.parquet", "part-00000-000001.parquet"


@pytest.fixture
def resume(pool, monkeypatch, tmp_path):
    def resume(command, *flags):
        """From its first file, which must stay as it is. Returns the whole output."""
        shutil.copytree(FORMAT_1 / command, out := tmp_path / command)
        (out / SECOND).unlink(missing_ok=True)
        run = job_runner(pool, monkeypatch)
        shown = run(command, FORMAT_1 / "images", out, "--rows-per-file", 1, *flags)
        assert "Resuming after 1 rows" in shown and "This run: 1 rows" in shown
        assert (out / FIRST).read_bytes() == (FORMAT_1 / command / FIRST).read_bytes()
        assert pq.read_schema(out / SECOND).equals(pq.read_schema(out / FIRST))
        return pq.read_table(out).to_pylist()

    return resume


def test_answers_resume_to_what_the_release_wrote(resume):
    resumed = resume("batch", "--prompt", ASK, "--max-tokens", 8)
    assert resumed == pq.read_table(FORMAT_1 / "batch").to_pylist()


def test_a_released_folder_grows(pool, monkeypatch, tmp_path):
    shutil.copytree(FORMAT_1 / "batch", out := tmp_path / "out")
    shutil.copytree(FORMAT_1 / "images", images := tmp_path / "images", copy_function=shutil.copy)
    (images / "0.png").write_bytes(FILES[1])
    shown = job_runner(pool, monkeypatch)("batch", images, out, "--prompt", ASK, "--max-tokens", 8)
    *stored, added = pq.read_table(out).to_pylist()
    assert "This run: 1 rows" in shown and stored == pq.read_table(FORMAT_1 / "batch").to_pylist()
    assert added == stored[1] | {"id": "0.png"}


def test_embeddings_resume_with_todays_keys_and_layouts(resume, pool):
    stored = resume("embed")
    for row, image in zip(stored, pool.encode(FILES, return_rows=True), strict=True):
        assert (row["key"], row["layout"]["tokens"]) == (image.key, [*image.layout.tokens])
        assert np.array_equal(np.array(row["rows"], np.float32), image.rows.numpy())


def test_preloaded_embeddings_answer_as_stock_without_a_decode(server, stock):
    messages, before = [user(FILES[0], ASK)], server.stats()
    assert_same(server.chat(messages, **GREEDY), stock(messages))
    assert all(server.stats()[n] == before[n] for n in ("images_decoded", "images_encoded"))
