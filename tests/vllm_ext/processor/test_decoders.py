"""Video and audio files as people have them, against what stock vLLM's loaders make of them."""

import os
import random
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO

from raypool import BadRequestError, Media
from raypool.config import MediaConfig
from raypool.media.clips import inspect_clip
from raypool.vllm_ext.processor.decoders import Decoders
from tests.support.clips import SIZE, frames, sound, video, video_part
from tests.support.prompts import picture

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
    "a variable frame rate": H264 | {"times": [0, 40, 80, 500, 540, 1500, 1540, 1580, 3000]},
    "WebM": {"format": "webm", "codec": "libvpx-vp9"},
    "WebM from a browser, without a length": {"format": "webm", "codec": "libvpx", "live": "1"},
    "MKV": {},
    "AVI": {"format": "avi", "codec": "mjpeg"},
}
SOUNDS = {
    "WAV": {},
    "stereo at 11,025 Hz": {"layout": "stereo", "rate": 11_025},
    "MP3": {"format": "mp3", "codec": "mp3", "rate": 44_100},
    "FLAC": {"format": "flac", "codec": "flac", "rate": 96_000},
    "Ogg": {"format": "ogg", "codec": "libopus", "rate": 48_000},
    "M4A": {"format": "ipod", "codec": "aac", "rate": 44_100, "layout": "stereo"},
}


def decode(file, modality="video", sampling=None, **limits):
    decoders = Decoders(SimpleNamespace(allowed_mm_limits={}), MediaConfig(**limits))
    return decoders(Media(file, modality=modality, sampling=sampling or {}))


def listed(images):
    return video_part(images)["video_url"]["url"].encode()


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
    assert inspect_clip(video(SHOWN, times=times), "video").seconds == pytest.approx(4, abs=0.6)


def test_one_frame_is_a_video():
    assert np.array_equal(decode(video(SHOWN[:1]))[0], [SHOWN[0]])


def test_a_list_of_frames_gives_stocks():
    pixels, times = decode(uri := listed(SHOWN), sampling={"fps": 3})
    loader = VideoMediaIO(ImageMediaIO(), fps=3)
    expected, expected_times = loader.load_base64("video/jpeg", uri.decode().split(",", 1)[1])
    assert np.array_equal(pixels, expected) and times == expected_times


@pytest.mark.parametrize("kind", SOUNDS)
def test_a_sound_gives_stocks_samples(kind):
    samples, rate = decode(file := sound(1, 2, **SOUNDS[kind]), "audio")
    expected, expected_rate = AudioMediaIO().load_bytes(file)
    assert np.array_equal(samples, expected) and rate == expected_rate
    assert len(samples) / rate == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    "kind", ["MOV", "MOV with a timecode", "WebM", "MKV", "AVI", "MP4, with its index first"]
)
def test_a_cut_video_is_refused(kind):
    file = video(frames(range(40)), **VIDEOS[kind])
    with pytest.raises(BadRequestError, match="cut short"):
        decode(file[: len(file) * 2 // 3])


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "M4A"])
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
    monkeypatch.setattr("vllm.multimodal.video.VideoLoader.read_frames", None)
    with pytest.raises(BadRequestError, match=f"media.{next(iter(limit))}"):
        decode(video(SHOWN), **limit)


def test_the_limits_hold_for_lists_of_frames_and_for_sounds():
    with pytest.raises(BadRequestError, match=r"media\.max_video_frames \(8\)"):
        decode(listed(SHOWN), max_video_frames=8)
    with pytest.raises(BadRequestError, match=r"it lasts 3 s, and media\.max_clip_s is 2"):
        decode(sound(1, 3), "audio", max_clip_s=2)
    with pytest.raises(BadRequestError, match=r"media\.max_decoded_size"):
        decode(sound(1, 3), "audio", max_decoded_size=1000)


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
