"""Writes one content in the many forms that browsers, phones and screen recorders give it."""

from contextlib import ExitStack
from fractions import Fraction
from io import BytesIO
from tempfile import NamedTemporaryFile

import av
import numpy as np
from PIL import Image

MILLISECOND = Fraction(1, 1000)
# Each encoder's setting for a picture that is close to its input, made quickly.
FINE = {
    "libx264": {"crf": "10"},
    "libx265": {"x265-params": "crf=10:log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx": {"crf": "4", "b": "2M", "auto-alt-ref": "0", "deadline": "realtime"},
    "libvpx-vp9": {"crf": "4", "b": "2M", "deadline": "realtime"},
    "mpeg4": {"qmax": "2"},
    "mjpeg": {"qmax": "2"},
}


def scene(number, size=(96, 64)):
    """Its grey tells its number. It is white at the top left and red at the top right."""
    width, height = size
    image = Image.new("RGB", size, (20 + 16 * (number % 14),) * 3)
    image.paste("white", (0, 0, width // 4, height // 4))
    image.paste("red", (width - width // 4, 0, width, height // 4))
    image.paste("blue", (0, height - height // 4, (1 + number // 14) * width // 8, height))
    return image


def record(
    images,
    times_ms,
    end_ms,
    format="mp4",
    codec="libx264",
    pixels="yuv420p",
    *,
    stated_rate=10,
    muxer=None,
    encoder=None,
    colours=None,
    pixel_ratio=None,
    display=None,
):
    """`display` is a player's turn in degrees, anticlockwise, and whether it then mirrors."""
    ends = dict(zip(times_ms, [*times_ms[1:], end_ms], strict=True))
    with NamedTemporaryFile() as file:
        with av.open(file.name, "w", format, options=muxer or {}) as container:
            track = container.add_stream(codec, stated_rate, FINE.get(codec, {}) | (encoder or {}))
            (track.width, track.height), track.pix_fmt = images[0].size, pixels
            context = track.codec_context
            if format != "avi":  # which has a slot for each step of its clock
                context.time_base = MILLISECOND
            if colours:
                context.colorspace, context.color_primaries = colours[:2]
                context.color_trc, context.color_range = colours[2:]
            if pixel_ratio:
                context.sample_aspect_ratio = pixel_ratio
            if display:
                track.set_display_rotation(display[0], hflip=display[1])
            packets = []
            for image, at_ms in zip(images, times_ms, strict=True):
                frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA")), "rgba")
                frame.pts, frame.time_base = at_ms, MILLISECOND
                packets += track.encode(frame)
            for packet in [*packets, *track.encode()]:
                at_ms = round(packet.pts * packet.time_base / MILLISECOND)
                packet.duration = round((ends[at_ms] - at_ms) * MILLISECOND / packet.time_base)
                container.mux(packet)
        return file.read()


def animation(images, times_ms, end_ms, format):
    delays = np.diff([*times_ms, end_ms]).tolist()
    options = {"append_images": images[1:], "duration": delays, "lossless": True}
    images[0].save(file := BytesIO(), format, save_all=True, **options)
    return file.getvalue()


def with_tracks(files, defaults, format="matroska"):
    """One file with the first track of each of these. `defaults` says which are marked so."""
    with ExitStack() as stack:
        sources = [stack.enter_context(av.open(BytesIO(file))) for file in files]
        container = stack.enter_context(av.open(joined := BytesIO(), "w", format))
        tracks = [container.add_stream_from_template(each.streams[0]) for each in sources]
        for track, is_default in zip(tracks, defaults, strict=True):
            track.disposition = av.stream.Disposition.default.value * is_default
        for source, track in zip(sources, tracks, strict=True):
            for packet in source.demux():
                if packet.size:
                    packet.stream = track
                    container.mux(packet)
    return joined.getvalue()


def packet_spans(file):
    """Where each packet of the first track lies in the file."""
    with av.open(BytesIO(file)) as container:
        packets = [bytes(each) for each in container.demux(container.streams[0]) if each.size]
    spans, end = [], 0
    for packet in packets:
        end = file.index(packet, end) + len(packet)
        spans.append((end - len(packet), end))
    return spans


def tones(seed, seconds, rate):
    """Exact in 16 bits, so that every lossless form holds the same numbers."""
    pitches = np.random.default_rng(seed).uniform(200, 1500, 4).repeat(int(seconds * rate) // 4)
    wave = 0.5 * np.sin(2 * np.pi * np.cumsum(pitches) / rate)
    return (np.round(wave * 32768) / 32768).astype(np.float32)


def dub(wave, rate, format="wav", codec="pcm_s16le", layout="mono", samples=None, **muxer):
    """The same wave in every channel."""
    interleaved = wave.repeat(av.AudioLayout(layout).nb_channels)[None]
    frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := BytesIO(), "w", format, options=muxer) as container:
        track = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        if samples:
            track.format = samples
        container.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()
