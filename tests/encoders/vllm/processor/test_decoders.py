"""Video and audio files as people have them, against what stock vLLM's loaders make of them."""

import os
import random
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY

from raypool import BadRequestError, Media
from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.decoders import Decoders
from tests.support.clips import SIZE, frames, listed, sound, video
from tests.support.prompts import picture
from tests.support.recordings import record

SHOWN = frames(range(9))
H264 = {"format": "mp4", "codec": "h264"}
VIDEOS = {
    "MP4, with its index at the end": H264,
    "MP4 in fragments": H264 | {"movflags": "frag_keyframe+empty_moov"},
    "MP4, with its index first": H264 | {"movflags": "faststart"},
    "MOV": H264 | {"format": "mov"},
    "MOV with a timecode": H264
    | {"format": "mov", "movflags": "faststart", "timecode": "01:00:00:00"},
    "a phone's rotated clip": H264 | {"format": "mov", "rotation": 90},
    "a phone's uneven times": H264 | {"fps": 30, "times": [0, 33, 68, 99, 134, 170, 199, 233, 267]},
    "WebM": {"format": "webm", "codec": "libvpx-vp9"},
    "WebM from a browser, without a length": {"format": "webm", "codec": "libvpx", "live": "1"},
    "MKV": {},
    "AVI": {"format": "avi", "codec": "mjpeg"},
}
LOADERS = {
    name
    for name, loader in VIDEO_LOADER_REGISTRY.name2class.items()
    if loader.__module__ == "vllm.multimodal.video"
    and not VIDEO_LOADER_REGISTRY.backend_requires_gpu(name)
}
# The matrix, the primaries, the transfer function and the range, as ITU-T H.273 numbers them.
COLOURS = {
    "BT.709": {"colours": (1, 1, 1, 1)},
    "BT.601": {"colours": (6, 6, 6, 1)},
    "a screen's sRGB, in full range": {"colours": (1, 1, 13, 2), "pixels": "yuv444p"},
    "10 bits": {"colours": (1, 1, 1, 1), "pixels": "yuv420p10le"},
    "a phone's HLG": {"colours": (9, 9, 18, 1), "pixels": "yuv420p10le"},
    "Display P3": {"colours": (1, 12, 13, 1)},
}
# Each conversion builds a table, which takes seconds.
RARER_COLOURS = {
    "HDR10": {"colours": (9, 9, 16, 1), "pixels": "yuv420p10le"},
    "HLG without primaries": {"colours": (2, 2, 18, 1)},
    "HLG with BT.601's": {"colours": (6, 6, 18, 1)},
    "BT.2020 without a transfer": {"colours": (9, 9, 2, 1)},
}
SOUNDS = {
    "WAV": {},
    "stereo at 11,025 Hz": {"layout": "stereo", "rate": 11_025},
    "six channels of 24 bits": {"layout": "5.1", "codec": "pcm_s24le"},
    "AIFF": {"format": "aiff", "codec": "pcm_s16be"},
    "AU": {"format": "au", "codec": "pcm_mulaw", "rate": 8000},
    "MP3": {"format": "mp3", "codec": "mp3", "rate": 44_100},
    "FLAC": {"format": "flac", "codec": "flac", "rate": 96_000},
    "Ogg": {"format": "ogg", "codec": "libopus", "rate": 48_000},
    "M4A": {"format": "ipod", "codec": "aac", "rate": 44_100, "layout": "stereo"},
}


def decode(file, modality="video", sampling=None, **limits):
    decoders = Decoders(SimpleNamespace(allowed_mm_limits={}), MediaConfig(**limits))
    return decoders(Media(file, modality=modality, sampling=sampling or {}))


@pytest.mark.parametrize("kind", VIDEOS)
@pytest.mark.parametrize("sampling", [{}, {"num_frames": 3}], ids=["whole", "sampled"])
def test_a_video_gives_stocks_frames_and_times(kind, sampling):
    pixels, times = decode(file := video(SHOWN, **VIDEOS[kind]), sampling=sampling)
    expected, expected_times = VideoMediaIO(ImageMediaIO(), **sampling).load_bytes(file)
    assert np.array_equal(pixels, expected) and times == expected_times
    assert len(pixels) == sampling.get("num_frames", len(SHOWN))
    assert pixels.shape[1:3] == (SIZE if "rotated" in kind else SIZE[::-1])


def test_a_piece_of_a_stream_may_start_late():
    times = [5 * 3_600_000 + 500 * n for n in range(len(SHOWN))]
    assert decode(video(SHOWN, times=times))[1] == decode(video(SHOWN))[1]


def test_one_frame_is_a_video():
    assert np.array_equal(decode(video(SHOWN[:1]))[0], [SHOWN[0]])


def test_a_list_of_frames_gives_stocks():
    pixels, times = decode(uri := listed(SHOWN), sampling={"fps": 3})
    loader = VideoMediaIO(ImageMediaIO(), fps=3)
    expected, expected_times = loader.load_base64("video/jpeg", uri.decode().split(",", 1)[1])
    assert np.array_equal(pixels, expected) and times == expected_times


def test_a_long_list_keeps_all_of_its_frames_unless_a_sample_is_asked_for():
    uri = listed(frames(range(64), (16, 16)))
    pixels, times = decode(uri)
    assert len(pixels) == 64 and times["frames_indices"] == [*range(64)]
    own_times = {"frames_indices": [*range(0, 128, 2)], "total_num_frames": 128}
    sample, times = decode(uri, sampling={"num_frames": 4} | own_times)
    assert np.array_equal(sample, pixels[[0, 21, 42, 63]])
    assert times["frames_indices"] == [0, 42, 84, 126]


@pytest.mark.parametrize("loader", sorted(LOADERS))
def test_each_of_vllms_loaders_samples_as_in_stock(loader):
    file, sampling = video(frames(range(45)), **H264, fps=6), {"video_backend": loader}
    pixels, times = decode(file, sampling=sampling)
    expected, expected_times = VideoMediaIO(ImageMediaIO(), **sampling).load_bytes(file)
    unnamed = {"video_backend": None}
    assert np.array_equal(pixels, expected) and times | unnamed == expected_times | unnamed


def test_a_loader_with_a_decoder_of_its_own_gets_no_file_that_it_would_misread():
    for file in (
        video(SHOWN, **H264, times=[0, 40, 80, 500, 540, 1500, 1540, 1580, 3000]),
        record([Image.new("RGBA", SIZE)] * 2, [0, 100], 200, "mov", "qtrle", "argb"),
    ):
        with pytest.raises(BadRequestError, match="would misread this file"):
            decode(file, sampling={"video_backend": "molmo2"})


@pytest.mark.parametrize(
    "kind", [*COLOURS, *(pytest.param(each, marks=pytest.mark.extended) for each in RARER_COLOURS)]
)
def test_colours_are_converted_as_in_stock(kind):
    file = record(frames([1, 2]), [0, 100], 200, **(COLOURS | RARER_COLOURS)[kind])
    assert np.array_equal(decode(file)[0], VideoMediaIO(ImageMediaIO()).load_bytes(file).media[0])


@pytest.mark.parametrize("kind", SOUNDS)
def test_a_sound_gives_stocks_samples(kind):
    samples, rate = decode(file := sound(1, 2, **SOUNDS[kind]), "audio")
    expected, expected_rate = AudioMediaIO().load_bytes(file)
    # Two decoders of a lossy format round differently. 3e-5 is one step of 16 bits.
    is_lossless = kind not in ("MP3", "Ogg")
    assert samples == pytest.approx(expected, rel=0, abs=0 if is_lossless else 3e-5)
    assert rate == expected_rate
    assert len(samples) / rate == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    "kind", ["MOV", "MOV with a timecode", "WebM", "MKV", "AVI", "MP4, with its index first"]
)
def test_a_cut_video_is_refused(kind):
    file = video(frames(range(40)), **VIDEOS[kind])
    with pytest.raises(BadRequestError, match="cut short"):
        decode(file[: len(file) * 2 // 3])


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "M4A", "MP3", "AIFF", "AU"])
def test_a_cut_sound_is_refused(kind):
    file = sound(1, 4, **SOUNDS[kind])
    with pytest.raises(BadRequestError, match="cut short"):
        decode(file[: len(file) // 2], "audio")


def test_a_video_whose_frames_are_corrupt_is_refused():
    file = video(frames(range(20)), **H264)
    start, end = file.index(b"mdat") + 4, file.index(b"moov") - 4
    with pytest.raises(BadRequestError, match=r"damaged|cannot be decoded"):
        decode(file[:start] + random.Random(0).randbytes(end - start) + file[end:])


@pytest.mark.parametrize(
    ("file", "modality", "cause"),
    [
        (b"", "video", "the file is empty"),
        (b"<html>", "audio", "no known video or audio format; it begins b'<html>'"),
        (picture(1), "video", "no known video or audio format"),
        (sound(1), "video", "no video track"),
        (video(SHOWN), "audio", "no audio track"),
        (listed(SHOWN[:1]) + b",AAAA", "video", "frame 2: not a known image format"),
        (listed([SHOWN[0], *frames([1], (32, 32))]), "video", "must have the same shape"),
    ],
    ids=["empty", "a page", "an image", "no video", "no audio", "a bad frame", "two sizes"],
)
def test_a_wrong_file_is_refused_with_the_cause(file, modality, cause):
    with pytest.raises(BadRequestError, match=cause):
        decode(file, modality)


@pytest.mark.parametrize(
    "limit",
    [
        {"max_clip_s": 2},
        {"max_video_frames": 8},
        {"max_decoded_size": 10**5},
        {"max_image_pixels": 6000},
    ],
    ids=lambda limit: next(iter(limit)),
)
def test_past_a_limit_no_frame_is_read(limit, monkeypatch):
    monkeypatch.setattr("raypool.media.display.Display.__call__", None)
    with pytest.raises(BadRequestError, match=f"media.{next(iter(limit))}"):
        decode(video(SHOWN), **limit)


def test_the_limits_hold_for_lists_of_frames_and_for_sounds():
    with pytest.raises(BadRequestError, match=r"media\.max_video_frames \(8\)"):
        decode(listed(SHOWN), max_video_frames=8)
    with pytest.raises(BadRequestError, match=r"it lasts 3 s, and media\.max_clip_s is 2"):
        decode(sound(1, 3), "audio", max_clip_s=2)


def test_a_sound_counts_its_spectrogram_which_is_far_larger_than_its_samples():
    samples, rate = decode(sound(1, 3), "audio", max_decoded_size=4_000_000)
    assert len(samples) == 3 * rate and samples.nbytes < 1_000_000
    with pytest.raises(BadRequestError, match=r"media\.max_decoded_size .* has room for 2 s"):
        decode(sound(1, 3), "audio", max_decoded_size=3_000_000)


@pytest.mark.parametrize("modality", ["video", "audio"])
def test_a_playlist_opens_no_other_file_or_url(modality, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("other.ts")  # which would block whoever opened it
    with socket.create_server(("127.0.0.1", 0)) as site:
        site.setblocking(False)
        url = f"http://127.0.0.1:{site.getsockname()[1]}/other.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            hls.format(url),
            hls.format("other.ts"),
            "ffconcat version 1.0\nfile other.ts",
        ):
            with pytest.raises(BadRequestError, match="no known video or audio format"):
                decode(text.encode(), modality)
        with pytest.raises(BlockingIOError):
            site.accept()
