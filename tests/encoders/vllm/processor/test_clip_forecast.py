import gc
import weakref
from io import BytesIO

import av
import pytest

from raypool import Config, Media
from raypool.encoders.vllm.processor.clip_forecast import ClipForecaster
from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.encoders.vllm.processor.tensors import size_of
from raypool.media.sound import load_sound, measure_sound
from raypool.media.video import VideoFile
from raypool.protocol.media import Forecast
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import build
from tests.support.clips import frames, sound, video, video_part

pytestmark = pytest.mark.slow


def extended(*families):
    return [pytest.param(family, marks=pytest.mark.extended) for family in families]


def forecast_and_real(family, folder):
    config = Config(model=build(family, folder))
    model = model_config(config)
    processor = ClipProcessor(model, config.media)

    def real(media):
        item, layout = processor(media)
        return Forecast(layout.cost, size_of(item))

    return ClipForecaster(model, config.media), real


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *extended("qwen2_5_vl", "internvl", "llava_onevision", "qwen2_5_omni")]
)
def test_a_videos_forecast_is_exact_and_decodes_no_sample(family, tmp_path, monkeypatch):
    forecast, real = forecast_and_real(family, tmp_path)
    files = [
        video(frames(range(21))),
        video(frames(range(9), (160, 48)), "mp4", "h264", fps=3, rotation=90),
        video(frames(range(4)), times=[0, 100, 200, 9000]),
        video_part(frames(range(5)))["video_url"]["url"].encode(),
    ]
    videos = [Media(file, modality="video") for file in files]
    videos += [Media(files[0], modality="video", sampling={"num_frames": 4, "fps": 1})]
    if family == "qwen3_vl":
        size = {"shortest_edge": 1024, "longest_edge": 64 * 64 * 4}
        videos += [Media(files[0], modality="video", processor_kwargs={"size": size})]
    expected = [*map(real, videos)]
    monkeypatch.setattr(VideoFile, "frames", None)
    assert [*map(forecast, videos)] == expected


@pytest.mark.parametrize("family", ["qwen2_audio", *extended("qwen2_5_omni")])
def test_a_sounds_forecast_is_never_too_large_and_within_three_seconds(family, tmp_path):
    forecast, real = forecast_and_real(family, tmp_path)
    for seconds in (0.3, 1.99, 4, 9.9, 25):
        for form in (("wav", "pcm_s16le", 8000), ("mp3", "mp3", 44_100), ("adts", "aac", 8000)):
            media = Media(sound(0, seconds, *form), modality="audio")
            told, actual = forecast(media), real(media)
            assert told.tensor_bytes <= actual.tensor_bytes
            assert actual.cost - 3 * 25 <= told.cost <= actual.cost  # 25 tokens a second


def test_sound_that_an_edit_list_hides_is_not_counted():
    whole, limits = sound(0, 8, "mp4", "aac", 48_000), Config(model="any").media
    with av.open(BytesIO(whole)) as source, av.open(cut := BytesIO(), "w", "mp4") as target:
        track = target.add_stream_from_template(source.streams.audio[0])
        for packet in filter(lambda each: each.size, source.demux()):
            packet.pts = packet.dts = packet.pts - 2 * 48_000
            packet.stream = track
            target.mux(packet)
    samples, rate = load_sound(cut.getvalue(), limits)
    assert len(samples) / rate == pytest.approx(6, abs=0.1)
    assert measure_sound(cut.getvalue(), limits)[0] == pytest.approx(6, abs=0.1)


def test_a_videos_file_is_freed_without_a_collection(tmp_path):
    for run in forecast_and_real("qwen3_vl", tmp_path):
        run(Media(file := video(frames(range(4))), modality="video"))
        gc.disable()
        try:
            run(media := Media(file, modality="video"))
            kept = weakref.ref(media)
            del media
            assert kept() is None
        finally:
            gc.enable()
