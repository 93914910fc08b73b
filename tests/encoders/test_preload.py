"""Which of the released folders a real tower accepts, and under which keys it finds their items."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from raypool import Config, ConfigError
from raypool.encoders.preload import find_stored, stored_images
from raypool.encoders.probe import measure
from raypool.encoders.registry import create_backend, resolve
from raypool.encoders.startup import build_backend
from raypool.frontend.file_keys import FileKeys
from raypool.media.decode import key_of
from raypool.migrations.keys import find_preloaded
from raypool.protocol.keys import fingerprint
from raypool.storage.provenance import check_measurement, needs_measurement
from tests.support.checkpoints import FAMILIES, WITH_SOUND, build
from tests.support.clips import frames, listed
from tests.support.recordings import dub, packet_spans, record, tones
from tests.support.released import (
    CLIP_FOLDERS,
    FORMAT_2,
    FORMAT_3,
    MODALITY_OF,
    OMNI,
    TOWER_WEIGHT,
    drifted,
    fine_tune,
    stored_items,
    with_other_provenance,
)

pytestmark = pytest.mark.slow

OLD, NEW = FORMAT_2 / "embed-clips", FORMAT_3 / "embed-clips"


def resolved_for(*preload, model=OMNI, processor=None, **args):
    sections = {"encoder": {"graphs": "off"}, "engine": {"args": {"dtype": "float32", **args}}}
    sections |= {"cache": {"preload": preload}, "processor": processor or {}}
    return resolve(Config(model=str(model), **sections))


def measured(resolved):
    backend, _ = build_backend(resolved)
    with closing(backend):
        return measure(backend, resolved)


def file_keys(resolved, held):
    fingerprints = (file.fingerprint for file in find_stored(resolved).values())
    return FileKeys(resolved, find_preloaded(fingerprints, held, resolved))


def upgraded(resolved):
    libraries = dict.fromkeys(resolved.identity.libraries, "99.0.0")
    return replace(resolved, identity=replace(resolved.identity, libraries=libraries))


@pytest.fixture(scope="module")
def measurement():
    return measured(resolved_for())


def test_folders_of_all_versions_preload_together_after_any_upgrade(measurement):
    resolved = upgraded(resolved_for(*CLIP_FOLDERS))
    files = find_stored(resolved)
    assert len({file.fingerprint for file in files.values()}) == 3
    assert sum(needs_measurement(file, resolved) for file in files.values()) == 2
    check_measurement(files.values(), resolved, measurement)

    loaded = stored_images([*files], create_backend(resolved), resolved, resolved.width)
    held = {key: layout.modality for key, layout, _ in loaded}
    keys = file_keys(resolved, held)

    for folder in CLIP_FOLDERS:
        for row, file, modality in stored_items(folder):
            assert keys.key(file, modality) == row["key"] and held[row["key"]] == modality
            own = key_of(resolved.fingerprint_for(modality), file + b"new", modality)
            assert keys.key(file + b"new", modality) == own


def old_clips():
    """Files that releases with vLLM's decoders stored, and whether those read them rightly."""
    shown, even, wave = frames(range(10)), ([*range(0, 1000, 100)], 1000), tones(0, 1, 16_000)
    broken = bytearray(record(shown, *even, "avi", "mjpeg", "yuvj420p"))
    for start, end in packet_spans(bytes(broken))[4:6]:
        broken[start:end] = bytes(end - start)
    clear = [Image.new("RGBA", (32, 32))] * 10
    mp3 = dub(wave, 16_000, "mp3", "libmp3lame")
    return [
        ("video", record(shown, *even), True),
        ("video", record(shown, *even, display=(90, False)), True),
        ("video", listed(shown), True),
        ("video", listed(4 * shown), False),
        ("video", record(shown, [*range(0, 900, 100), 5000], 5100), False),
        (
            "video",
            record(shown, *even, muxer={"movflags": "frag_keyframe"}, encoder={"g": "3"}),
            False,
        ),
        ("video", record(shown, *even, display=(0, True)), False),
        ("video", record(shown, *even, pixel_ratio=Fraction(2)), False),
        ("video", record(clear, *even, "mov", "qtrle", "argb"), False),
        ("video", bytes(broken), False),
        ("audio", dub(wave, 16_000), True),
        ("audio", mp3, True),
        ("audio", dub(wave, 16_000, "ogg", "libopus"), True),
        ("audio", 3 * dub(wave, 16_000), False),
        ("audio", mp3[: len(mp3) // 2], False),
    ]


def test_stored_clips_that_were_misread_are_not_served_and_the_others_are():
    resolved, clips = resolved_for(NEW), old_clips()
    (stored,) = {file.fingerprint for file in find_stored(resolved).values()}

    def old_key(modality, file):
        return key_of(
            stored + fingerprint(resolved.identity.clip_settings[modality]), file, modality
        )

    assert all(old_key(m, file) == row["key"] for row, file, m in stored_items(NEW) if m != "image")
    held = {old_key(modality, file): modality for modality, file, _ in clips}
    keys = file_keys(resolved, held)
    served = [keys.key(file, modality) in held for modality, file, _ in clips]
    assert served == [is_right for _, _, is_right in clips]


def test_format_2s_clips_are_not_found_under_other_sampling():
    resolved = resolved_for(OLD, media_io_kwargs={"video": {"fps": 1}})
    items = stored_items(OLD)
    held = {row["key"]: modality for row, _, modality in items}
    keys = file_keys(resolved, held)
    found = {modality: keys.key(file, modality) == row["key"] for row, file, modality in items}
    assert (found["video"], found["image"]) == (False, True)


def test_the_tower_measures_as_it_did_for_the_released_folder(measurement):
    stored = next(iter(find_stored(resolved_for(NEW)).values())).provenance
    assert measurement.tower == stored.measurement.tower
    for modality in MODALITY_OF.values():
        now, then = measurement.probes[modality], stored.measurement.probes[modality]
        assert now.layout == then.layout
        torch.testing.assert_close(now.sketch, then.sketch, atol=1e-2, rtol=1e-3)


BLACK = {"image": {"rgba_background_color": [0, 0, 0]}}


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        (NEW, {"dtype": "bfloat16"}, "dtype was float32, and is now bfloat16"),
        (NEW, {"processor": {"max_pixels": 8192}}, "processor was {}, and is now .*8192"),
        (NEW, {"media_io_kwargs": BLACK}, "media_io_kwargs.image was {}, and is now .*rgba"),
        (NEW, {"media_io_kwargs": {"video": {"fps": 1}}}, "media_io_kwargs.video was {}"),
        (OLD, {"dtype": "bfloat16"}, "dtype was float32, and is now bfloat16"),
        (OLD, {"processor": {"max_pixels": 8192}}, "weights, processor, .* differ"),
        (OLD, {"media_io_kwargs": BLACK}, "media_io_kwargs.image differ"),
    ],
)
def test_other_settings_are_refused_by_name(folder, settings, message):
    with pytest.raises(ConfigError, match=f"cache.preload: .* another encoder: .*{message}"):
        find_stored(resolved_for(folder, **settings))


def test_the_sampling_of_videos_does_not_matter_to_a_file_of_images():
    images = NEW / "part-00000-000001.parquet"
    (file,) = find_stored(resolved_for(images, media_io_kwargs={"video": {"fps": 1}})).values()
    assert file.modalities == ("image",)


@pytest.mark.parametrize("modality", MODALITY_OF.values())
def test_a_probe_that_disagrees_is_refused_and_names_the_library(modality, measurement, tmp_path):
    resolved = resolved_for(with_other_provenance(tmp_path / "rows", drifted(modality)))
    message = f"the {modality} probe's embeddings differ by 0.091 .*pillow was 12.0.0"
    with pytest.raises(ConfigError, match=message):
        check_measurement(find_stored(resolved).values(), resolved, measurement)


def test_a_library_may_add_a_setting_but_not_change_a_limit(measurement, tmp_path):
    def check(name, value):
        def change(provenance):
            provenance["identity"]["libraries"]["transformers"] = "5.0.0"
            provenance["measurement"]["model_settings"][name] = value

        resolved = resolved_for(with_other_provenance(tmp_path / name, change))
        check_measurement(find_stored(resolved).values(), resolved, measurement)

    check("video_processor.since_removed", 1)
    with pytest.raises(ConfigError, match=r"video_processor\.max_frames was 64, and is now 768"):
        check("video_processor.max_frames", 64)


def check_fine_tune(model):
    resolved = resolved_for(NEW, model=model)
    check_measurement(find_stored(resolved).values(), resolved, measured(resolved))


def test_a_fine_tune_is_served_only_with_the_same_tower_and_processor(tmp_path):
    check_fine_tune(model := fine_tune(tmp_path / "language"))
    with pytest.raises(ConfigError, match="do not serve a fine-tune"):
        find_stored(resolved_for(OLD, model=model))
    with pytest.raises(ConfigError, match="the tower's weights differ"):
        check_fine_tune(fine_tune(tmp_path / "tower", TOWER_WEIGHT))

    # The probes are too small to meet this limit.
    config = fine_tune(tmp_path / "processor") / "processor_config.json"
    settings = json.loads(config.read_text())
    settings["image_processor"]["size"]["longest_edge"] = 100_000
    config.write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=r"image_processor\.size\.longest_edge was 262144"):
        check_fine_tune(config.parent)


def test_damaged_metadata_is_refused(tmp_path):
    shutil.copy(NEW / "part-00000-000001.parquet", part := tmp_path / "part.parquet")
    table = pq.read_table(part)
    stamp = table.schema.metadata | {b"raypool.encoder": b"{}"}
    pq.write_table(table.replace_schema_metadata(stamp), part)
    with pytest.raises(ConfigError, match=r"part\.parquet has damaged metadata"):
        find_stored(resolved_for(part))


@pytest.mark.extended
@pytest.mark.parametrize("family", [*FAMILIES, *WITH_SOUND])
def test_each_family_has_a_probe_and_settings_for_all_that_it_takes(family, tmp_path):
    resolved = resolved_for(model=build(family, tmp_path))
    found = measured(resolved)
    assert found.tower and found.probes.keys() == resolved.max_items.keys()
    for modality in resolved.max_items:
        assert any(found.probes[modality].sketch)
        assert any(name.startswith(f"{modality}_processor.") for name in found.model_settings)
    assert not any(" at 0x" in str(value) for value in found.model_settings.values())
    assert str(tmp_path) not in str(found.model_settings)
