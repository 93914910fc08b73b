import hashlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from raypool import ConfigError
from raypool.encoders.probe import measure, probe_file, sketch, values_checksum
from raypool.encoders.startup import build_backend
from raypool.media.rows import relative_error
from raypool.protocol.media import MODALITIES
from raypool.storage.provenance import Provenance, StoredFile, check_measurement
from raypool.vllm_compat.identity import identify
from tests.support.backends import resolved
from tests.support.towers import save


def test_the_probes_files_never_change():
    hashes = [hashlib.sha256(probe_file(each)).hexdigest()[:16] for each in MODALITIES]
    assert hashes == ["827e653b4c51df2e", "1fb6ec9cfcaaebd2", "b8f56ea6638170b5"]


def test_the_checksum_follows_the_values_and_not_their_layout():
    q, k = torch.randn(2, 600, 500, generator=torch.Generator().manual_seed(0)).bfloat16()
    checksum = values_checksum([q, k])
    fused = torch.nn.functional.pad(torch.cat([k, q]).T, (0, 8))
    assert values_checksum([fused]) == values_checksum([q.float(), k, q[:0]]) == checksum
    assert values_checksum([-q, k]) != checksum
    k[599, 499] *= 1.01
    assert values_checksum([q, k]) != checksum


@pytest.mark.parametrize("size", [1e-3, 0.1])
def test_a_sketch_keeps_the_relative_error(size):
    rows, noise = torch.randn(2, 50, 100, generator=torch.Generator().manual_seed(0))
    sketches = (torch.tensor(sketch(each)) for each in (rows + size * noise, rows))
    assert relative_error(*sketches) == pytest.approx(size, rel=0.25)


def described(model="a", width=256, **encoder):
    """A pool's view of itself, its measurement, and a file of images that it wrote."""
    pool = resolved(model, width, encoder={"graphs": "off", **encoder})
    pool = replace(pool, identity=identify(pool.config), max_items={"image": 1})
    measurement = measure(build_backend(pool)[0], pool)
    stored = Provenance.load(Provenance(pool.identity, measurement).dump())
    return pool, measurement, [StoredFile("rows", pool.fingerprint, stored, ("image",))]


def test_a_backend_that_hides_its_weights_is_always_probed_and_serves_no_other_checkpoint():
    backend = {"backend": "tests.support.backends:Configurable"}
    pool, measurement, files = described(**backend)
    check_measurement(files, pool, measurement)

    class Retrained(type(build_backend(pool)[0])):
        def forward_batch(self, items, target_bucket):
            return [2 * rows for rows in super().forward_batch(items, target_bucket)]

    with pytest.raises(ConfigError, match="the image probe's embeddings differ by 1 "):
        check_measurement(files, pool, measure(Retrained("a"), pool))
    with pytest.raises(ConfigError, match="does not show its tower's weights"):
        check_measurement(files, *described("b", **backend)[:2])


def test_a_backend_that_takes_no_picture_is_judged_by_its_settings():
    pool, measurement, files = described(backend="tests.support.backends:Scripted")
    assert measurement.probes == {}
    upgraded = replace(pool, identity=replace(pool.identity, libraries={}))
    check_measurement(files, upgraded, measurement)


def test_a_backend_may_find_out_only_in_its_tower_that_it_takes_no_picture():
    pool, measurement, _ = described(backend="tests.support.backends:Configurable")

    def forward_batch(items, target_bucket):
        raise ValueError("this is not a point cloud")

    (backend := build_backend(pool)[0]).forward_batch = forward_batch
    assert measurement.probes and measure(backend, pool).probes == {}


def test_a_tower_from_transformers_serves_any_model_until_its_weights_change(tmp_path):
    save("vit", tmp_path)
    options = {"model": str(tmp_path), "projector": str(tmp_path / "projector.safetensors")}
    encoder = {"backend": "transformers", "options": options, "width": 48}
    *_, files = described(**encoder)
    check_measurement(files, *described("b", **encoder)[:2])

    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    weights["layernorm.bias"][0] += 1e-6
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match="the tower's weights differ"):
        check_measurement(files, *described(**encoder)[:2])
