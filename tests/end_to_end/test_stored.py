"""Pools of their own on the released folders of a tiny model that takes all three modalities."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from raypool import ConfigError, Pool
from tests.support.clips import frames, sound, video
from tests.support.jobs import job_runner, without_marks
from tests.support.prompts import picture
from tests.support.released import (
    CLIP_FOLDERS,
    FORMAT_2,
    FORMAT_3,
    MODALITY_OF,
    OMNI,
    drifted,
    fine_tune,
    with_other_provenance,
)

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.usefixtures("local_ray")]

NEW = FORMAT_3 / "embed-clips"


def config_of(*preload, model=OMNI, encoders=1):
    return {
        "model": str(model),
        "encoder": {"replicas": encoders, "graphs": "off"},
        "engine": {"replicas": 0, "args": {"dtype": "float32"}},
        "cache": {"preload": preload},
    }


def assert_serves(pool, output, input):
    """Every item of the output, under its stored key, without decoding or encoding anything."""
    before, rows = pool.stats(), pq.read_table(output).to_pylist()
    assert len(rows) == len([*input.iterdir()])
    for row in rows:
        modality = MODALITY_OF[row["id"].removeprefix("new-")]
        (item,) = pool.encode(input / row["id"], modality=modality, return_rows=True)
        assert (item.source, item.key) == ("hit", row["key"])
        assert np.array_equal(item.rows.numpy(), np.array(row["rows"], np.float32))
    assert all(pool.stats()[name] == before[name] for name in ("images_decoded", "images_encoded"))


def test_an_old_folder_grows_and_then_preloads_whole_beside_others(monkeypatch, tmp_path):
    shutil.copytree(FORMAT_2 / "embed-clips", out := tmp_path / "out")
    shutil.copytree(FORMAT_2 / "clips", input := tmp_path / "clips")
    (input / "new-a.mp4").write_bytes(video(frames(range(30, 34))))
    (input / "new-c.png").write_bytes(picture(30))
    with Pool(config_of()):
        run = job_runner(monkeypatch)
        assert "This run: 2 rows" in run("embed", input, out)
        # The sound's file is written again, and keeps a video that has format 2's key.
        (input / "b.flac").write_bytes(sound(30))
        assert "This run: 1 rows" in run("embed", input, out)

    others = FORMAT_2 / "embed-more-clips", NEW
    with Pool(config_of(out, *others)) as pool:
        assert_serves(pool, out, input)
        for folder in others:
            assert_serves(pool, folder, CLIP_FOLDERS[folder])


def test_a_fine_tune_preloads_and_adds_to_its_base_models_folder(monkeypatch, tmp_path):
    shutil.copytree(NEW, out := tmp_path / "out")
    (out / "part-00000-000001.parquet").unlink()
    shutil.copytree(FORMAT_2 / "embed-clips", old := tmp_path / "old")
    with Pool(config_of(NEW, model=fine_tune(tmp_path / "model"))) as pool:
        assert_serves(pool, NEW, CLIP_FOLDERS[NEW])
        run = job_runner(monkeypatch)
        assert "This run: 1 rows" in run("embed", CLIP_FOLDERS[NEW], out)
        assert "do not serve a fine-tune" in run("embed", FORMAT_2 / "clips", old, status=1)
    assert without_marks(pq.read_table(out).to_pylist()) == pq.read_table(NEW).to_pylist()


def test_a_probe_that_disagrees_stops_a_pool_and_a_render_server_goes_without(tmp_path):
    folder = with_other_provenance(tmp_path / "rows", drifted("video"))
    with pytest.raises(ConfigError, match=r"cache\.preload: .* video probe.s embeddings differ"):
        Pool(config_of(folder))
    with Pool(config_of(folder, FORMAT_2 / "embed-clips", encoders=0)) as pool:
        assert pool.stats()["cache"]["entries"] == 3
