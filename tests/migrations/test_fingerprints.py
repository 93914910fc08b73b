"""Each hash here is what `encoder_fingerprint` of an old commit returned for these very files."""

import os
from pathlib import Path

import pytest

from raypool import Config
from raypool.migrations.fingerprints import is_this_encoder
from raypool.protocol.pool import ResolvedModel
from raypool.storage.model_files import folder_digests, local_files, sizes_and_times
from raypool.vllm_compat.identity import identify

PROJECTED = {"backend": "transformers", "options": {"projector": "p.safetensors", "layer": -2}}
ON_BLUE = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 255]}}}
FORMAT_1 = "ef66902ff89dca7f2c8b4fd19c724d76cb61d4e9639967deb99704910f6158f1"
FORMAT_2 = "dff8fdeb27509db2ff36a659feeb1b5cfb550a0bfd774a82c176b5afffdecf7a"
WITH_SETTINGS = {
    "3966b6562aa0fc072ad462e895525164e9ab727c712ee67ec7a52c0545b59e23": {"encoder": PROJECTED},
    "35803a2cd4f86e99e72834bf0f3b6f343c308581448caab6243e94bd57fedca9": {"encoder": PROJECTED},
    "7f749d2fd375a1937df91d90e8cc4eb5ca47a8540dd0ac275f5ea316a8e4ec69": ON_BLUE,
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # as format 1's hash includes the model's path
    Path("model").mkdir()
    Path("p.safetensors").write_text("projector")
    for name, text in {"model.safetensors": "weights", "config.json": "{}"}.items():
        Path("model", name).write_text(text)
        os.utime(Path("model", name), (1_700_000_000, 1_700_000_000))


def recognises(stored, encoder=None, **args):
    engine = {"args": {"dtype": "float32", "revision": None, **args}}
    config = Config(model="model", encoder=encoder or {}, engine=engine)
    seen = {"files": local_files(config), "identity": identify(config)}
    seen |= {"model_digests": folder_digests("model"), "model_times": sizes_and_times("model")}
    return is_this_encoder(stored, ResolvedModel(config, "", True, 1, 1, False, **seen))


def test_format_1_knew_a_folder_by_its_times_and_format_2_by_its_content():
    assert recognises(FORMAT_1) and recognises(FORMAT_2)
    os.utime("model/model.safetensors", (1, 1))
    assert not recognises(FORMAT_1) and recognises(FORMAT_2)
    Path("model/model.safetensors").write_text("trained")
    assert not recognises(FORMAT_2)


@pytest.mark.parametrize("stored", WITH_SETTINGS)
def test_a_hash_is_recognised_only_with_its_own_settings(stored):
    settings = WITH_SETTINGS[stored]
    assert recognises(stored, **settings)
    assert not recognises(stored) and not recognises(stored, **settings, dtype="bfloat16")


def test_a_retrained_projector_is_not_recognised():
    Path("p.safetensors").write_text("retrained")
    assert not any(recognises(stored, PROJECTED) for stored in WITH_SETTINGS)
