"""Generated videos, sounds and documents, and what it means for answers about them to agree."""

import base64
from fractions import Fraction
from io import BytesIO
from tempfile import NamedTemporaryFile

import av
import numpy as np
from PIL import Image

from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    encode,
    outcome,
    picture,
    user,
)

SIZE = (96, 64)


def frames(seeds, size=SIZE):
    return [Image.open(BytesIO(picture(seed, size))) for seed in seeds]


def video(
    images, format="matroska", codec="ffv1", fps=2, times=None, rotation=0, timecode=None, **options
):
    """By default without loss. `times` are in milliseconds."""
    with NamedTemporaryFile() as file:  # FFmpeg moves an index to the front by the name
        container = av.open(file.name, "w", format, options=options)
        if timecode:
            container.metadata["timecode"] = timecode
        _write(container, images, codec, fps, times, rotation)
        return file.read()


def _write(container, images, codec, fps, times, rotation):
    with container:
        track = container.add_stream(codec, fps)
        track.width, track.height = images[0].size
        track.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if times:
            track.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            track.set_display_rotation(rotation)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(track.encode(frame))
        container.mux(track.encode())


def sound(seed, seconds=1.0, format="wav", codec="pcm_s16le", rate=16_000, layout="mono"):
    """A few tones, one after another."""
    pitches = np.random.default_rng(seed).uniform(200, 3000, 4).repeat(int(seconds * rate / 4))
    wave = 0.5 * np.sin(2 * np.pi * np.cumsum(pitches) / rate)
    channels = np.tile(wave, (len(av.AudioLayout(layout).channels), 1)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := BytesIO(), "w", format) as container:
        track = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        container.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()


def document(images, format="PDF", **options):
    return encode(images[0], format, save_all=True, append_images=images[1:], **options)


def b64(file):
    return base64.b64encode(file).decode()


def video_part(file):
    """Of a file, or of a list of images."""
    if isinstance(file, list):
        url = "data:video/jpeg;base64," + ",".join(b64(encode(each, "JPEG")) for each in file)
    else:
        url = f"data:video/mp4;base64,{b64(file)}"
    return {"type": "video_url", "video_url": {"url": url}}


def listed(images):
    """A list of frames, as the decoders get it."""
    return video_part(images)["video_url"]["url"].encode()


def audio_part(file):
    return {"type": "input_audio", "input_audio": {"data": b64(file), "format": "wav"}}


def assert_differs(answer, expected):
    """By the very check that parity passes."""
    try:
        assert_same(answer, expected)
    except AssertionError:
        return
    raise AssertionError(f"both answers are {outcome(answer)[1]}")


def assert_video_parity(chat, stock, most_videos=2):
    """And the same check fails if two frames are swapped, the rate changes, or the clip is gone."""

    def same(*contents, **params):
        expected = stock.chat([user(*contents)], **GREEDY, **params)
        assert_same(chat([user(*contents)], **GREEDY, **params), expected)
        return expected

    shown, ask = frames(range(8)), "What happens?"
    # Every family then takes two frames of each second, if there are more.
    sampling = {"media_io_kwargs": {"video": {"fps": 2}}}
    expected = same(video_part(video(shown)), ask, **sampling)
    swapped = video([shown[5], *shown[1:5], shown[0], *shown[6:]])
    assert_same_check_fails(chat([user(video_part(swapped), ask)], **GREEDY, **sampling), expected)
    assert_differs(same(video_part(video(shown, fps=4)), ask, **sampling), expected)
    assert_differs(chat([user(ask)], **GREEDY), expected)

    same(video_part(shown[:5]), ask)
    same(video_part(shown[:4]), ask, media_io_kwargs={"video": {"fps": 4}})
    earlier = [video_part(shown[:2]), "and"] if most_videos > 1 else []
    same(*earlier, picture(1, SIZE), "and", video_part(video(shown[2:6])), ask)


def assert_frames_are_reused(chat, stock, rows_encoded):
    """Of 8 frames, a window that has moved by 2 encodes a quarter, and so does a still scene."""

    def cost(seeds):
        messages, before = [user(video_part(frames(seeds)), "And now?")], rows_encoded()
        assert_same(chat(messages, **GREEDY), stock.chat(messages, **GREEDY))
        return rows_encoded() - before

    whole = cost(range(100, 108))
    assert 0 < cost(range(102, 110)) == whole // 4
    assert 0 < cost([110] * 8) <= whole // 4


def assert_audio_parity(chat, stock):
    """And the same check fails for another sound, another sample rate, or none."""

    def same(*contents):
        expected = stock.chat([user(*contents)], **GREEDY)
        assert_same(chat([user(*contents)], **GREEDY), expected)
        return expected

    expected = same(audio_part(file := sound(1)), ask := "What is this?")
    assert_same_check_fails(chat([user(audio_part(sound(2)), ask)], **GREEDY), expected)
    faster = file.replace((16_000).to_bytes(4, "little"), (24_000).to_bytes(4, "little"), 1)
    assert_differs(same(audio_part(faster), ask), expected)
    assert_differs(chat([user(ask)], **GREEDY), expected)

    url = f"data:audio/mp3;base64,{b64(sound(3, 2, 'mp3', 'mp3', 44_100, 'stereo'))}"
    same({"type": "audio_url", "audio_url": {"url": url}}, "and", audio_part(file), ask)
