"""The folders in tests/released, which earlier releases wrote. Never write them again.

Commit 86d8c6c wrote format 1 and commit c877347 format 2, both on vLLM 0.35.0. Format 3 was
written on vLLM 0.36.0. Two things were changed afterwards: the `input` of each manifest, which was
an absolute path, is only the folder's name, and each `embed` has only its first file.

With SmolVLM and the `TILED` processor, for formats 1 and 2:

    raypool batch CONFIG --input images --output batch --rows-per-file 1 --prompt ... --max-tokens 8
    raypool embed CONFIG --input images --output embed --rows-per-file 1

With a model that echoes its prompt, and the tables of tests/batch/test_old_formats.py:

    raypool batch --attach default --input in --output tables --rows-per-file 2

With format-2/omni, a tiny Qwen2.5-Omni with random weights, for formats 2 and 3:

    raypool embed CONFIG --input clips --output embed-clips --all-kinds --rows-per-file 2
    raypool embed CONFIG --input more-clips --output embed-more-clips --all-kinds

The last ran with transformers 5.26.0 and av 17.1.0, and all others with 5.25.1 and 18.1.1.
"""

import json
import shutil

import pyarrow.parquet as pq
from safetensors.torch import load_file, save_file

from tests.support.servers import ROOT

FORMAT_1, FORMAT_2, FORMAT_3 = (ROOT / "tests" / "released" / f"format-{n}" for n in (1, 2, 3))
OMNI = FORMAT_2 / "omni"
CLIP_FOLDERS = {
    FORMAT_2 / "embed-clips": FORMAT_2 / "clips",
    FORMAT_2 / "embed-more-clips": FORMAT_2 / "more-clips",
    FORMAT_3 / "embed-clips": FORMAT_3 / "clips",
}
"""Each output of `OMNI`, with its input."""
MODALITY_OF = {"a.mp4": "video", "b.flac": "audio", "c.png": "image"}
LANGUAGE_WEIGHT = "thinker.model.layers.0.mlp.up_proj.weight"
TOWER_WEIGHT = "thinker.visual.blocks.0.mlp.up_proj.weight"


def stored_items(output):
    """Each row of one of `CLIP_FOLDERS`, with its file and its modality."""
    rows = pq.read_table(output).to_pylist()
    assert [row["id"] for row in rows] == [*MODALITY_OF]
    return [(r, (CLIP_FOLDERS[output] / r["id"]).read_bytes(), MODALITY_OF[r["id"]]) for r in rows]


def fine_tune(folder, weight=LANGUAGE_WEIGHT):
    """A copy of `OMNI` in which one value of this weight has changed."""
    shutil.copytree(OMNI, folder)
    weights = {name: each.clone() for name, each in load_file(OMNI / "model.safetensors").items()}
    weights[weight][0, 0] += 0.01
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_other_provenance(folder, change):
    """A copy of format 3's output. `change` edits what each file records of its encoder."""
    shutil.copytree(FORMAT_3 / "embed-clips", folder)
    for part in folder.glob("*.parquet"):
        table = pq.read_table(part)
        change(provenance := json.loads(table.schema.metadata[b"raypool.encoder"]))
        stamp = table.schema.metadata | {b"raypool.encoder": json.dumps(provenance)}
        pq.write_table(table.replace_schema_metadata(stamp), part)
    return folder


def drifted(modality):
    """A change that says that another Pillow made embeddings a tenth larger."""

    def change(provenance):
        provenance["identity"]["libraries"]["pillow"] = "12.0.0"
        probe = provenance["measurement"]["probes"][modality]
        probe["sketch"] = [1.1 * each for each in probe["sketch"]]

    return change
