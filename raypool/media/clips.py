"""Looks into a video or audio file before a decoder does. It reads packets, and decodes none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from math import inf

import av
from av.container import InputContainer

from raypool.errors import BadRequestError
from raypool.types import Modality

# FFmpeg knows more, but playlists and the like would have it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,wav,w64,mp3,flac,aac,aiff,caf,amr"
_CLOSED = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_GUESSED_LENGTH = ("mp3", "aac", "amr", "mpeg", "mpegts", "gif", "flv", "asf")
_SLACK_S, _SLACK_SHARE = 0.25, 0.05
_UNKNOWN_RIFF_SIZE = 0x7F00_0000
"""A program that writes to a pipe leaves a size over this in the header."""


@dataclass(frozen=True)
class Clip:
    seconds: float
    frame_pixels: int = 0
    decoded_bytes: int = 0
    """Of a sound. A video's depend on its sampling."""


def confine_opencv() -> None:
    """It has an FFmpeg of its own, which reads this whenever it opens a file."""
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "|".join(map(";".join, _CLOSED.items()))


def inspect_clip(file: bytes, modality: Modality) -> Clip:
    """Raises unless the file is whole, and has such a track."""
    with _opened(file) as container:
        tracks = container.streams.audio if modality == "audio" else _moving(container)
        if not tracks:
            raise BadRequestError(f"the file has no {modality} track")
        if (codec := tracks[0].codec_context) is None:
            raise BadRequestError(f"its {modality} track has a codec that FFmpeg lacks")
        (start_s, end_s), declared_s = (
            _packets_s(container),
            (container.duration or 0) / av.time_base,
        )
        found_s = end_s - start_s
        # A piece of a stream starts late, and some containers count their length from 0.
        is_short = declared_s - max(found_s, end_s) > _SLACK_S + _SLACK_SHARE * declared_s
        if is_short and container.format.name not in _GUESSED_LENGTH:
            raise BadRequestError(f"the file is cut short: {found_s:.1f} s of {declared_s:.1f} s")
        size = int.from_bytes(file[4:8], "little") if file.startswith(b"RIFF") else 0
        if len(file) < size < _UNKNOWN_RIFF_SIZE:  # FFmpeg would fit the length to what is there
            raise BadRequestError(f"the file is cut short: {len(file):,} of {size + 8:,} bytes")
        if isinstance(codec, av.VideoCodecContext):
            return Clip(found_s, frame_pixels=codec.width * codec.height)
        return Clip(found_s, decoded_bytes=int(4 * found_s * codec.sample_rate * codec.channels))


@contextmanager
def _opened(file: bytes) -> Iterator[InputContainer]:
    if not file:
        raise BadRequestError("the file is empty")
    try:
        container = av.open(BytesIO(file), "r", options=_CLOSED, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        cause = "the file is cut short or damaged, or of no known video or audio format"
        raise BadRequestError(f"{cause}; it begins {file[:16]!r}") from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise BadRequestError(f"the file is damaged: {error.strerror}") from None


def _moving(container: InputContainer) -> list[av.VideoStream]:
    """An album's cover is a video track too."""
    cover = av.stream.Disposition.attached_pic
    return [track for track in container.streams.video if not track.disposition & cover]


def _packets_s(container: InputContainer) -> tuple[float, float]:
    """When the first packet begins and the last ends. A timecode's one packet spans any cut."""
    start_s, end_s = inf, -inf
    for packet in container.demux():
        at = packet.dts if packet.pts is None else packet.pts
        if at is not None and packet.stream.type != "data":
            start_s = min(start_s, float(at * packet.time_base))
            end_s = max(end_s, float((at + (packet.duration or 0)) * packet.time_base))
    return (start_s, end_s) if start_s <= end_s else (0, 0)
