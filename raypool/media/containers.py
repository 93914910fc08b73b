"""Opens a video or audio file with FFmpeg, and checks that the file is complete."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from math import inf
from typing import TypeVar

import av
from av.container import InputContainer

from raypool.config import MediaConfig
from raypool.errors import BadRequestError

Track = TypeVar("Track", av.VideoStream, av.AudioStream)

# FFmpeg knows more formats, but some, such as playlists, would make it open other files and URLs.
_FORMATS = (
    *("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ogg", "gif", "apng"),
    *("wav", "w64", "mp3", "flac", "aac", "aiff", "caf", "amr", "au"),
)
CONFINED = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}
"""The options under which FFmpeg reads nothing but the file that it was given."""

BROADCAST_FORMATS = ("mpegts", "mpeg")
CLOCK_JUMP_S = 10
PACKETS_BETWEEN_CHECKS = 1 << 12
"""How often a reader checks its limits, so that it refuses a long file before the end."""
_GUESSED_LENGTH = ("mp3", "aac", "amr", "mpeg", "mpegts", "gif", "apng", "asf")
_MP3_FRAME_COUNT = re.compile(
    rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x07\x0f]|VBRI\0\x01.{8})(.{4})", re.DOTALL
)
"""The header that gives an MP3 file's number of frames. Most MP3 writers put it in the first frame,
unless they write to a pipe."""
_MP3_HEADER_BYTES = 4096
_SLACK_S, _SLACK_SHARE = 0.25, 0.05
_PLACEHOLDER_SIZE = 999_999_999
"""A program that streams a WAV file writes 0, or a size of at least this, in the header."""
_HEADER_BYTES = 128
"""How far a WAV file's stated size may be off, as some writers count the header twice."""
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")


@contextmanager
def open_container(file: bytes) -> Iterator[InputContainer]:
    """Open a file with FFmpeg. Within the block, FFmpeg's errors become `BadRequestError`."""
    if not file:
        raise BadRequestError("the file is empty")
    options = CONFINED | ({"ignore_length": "1"} if _outgrew_its_header(file) else {})
    try:
        container = av.open(BytesIO(file), "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        cause = "the file is cut short or damaged, or of no known video or audio format"
        raise BadRequestError(f"{cause}; it begins {file[:16]!r}") from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise BadRequestError(f"the file is damaged: {error.strerror}") from None


def played_track(tracks: Sequence[Track], kind: str) -> Track:
    """The one track of these that a player plays. Raises if the file does not single one out."""
    if not tracks:
        raise BadRequestError(f"the file has no {kind} track")
    defaults = [track for track in tracks if track.disposition & av.stream.Disposition.default]
    if len(candidates := defaults or tracks) > 1:
        raise BadRequestError(
            f"the file has {len(tracks)} {kind} tracks, and does not mark exactly one as the "
            "default; send a file with one track"
        )
    if candidates[0].codec_context is None:
        raise BadRequestError(f"its {kind} track has a codec that FFmpeg lacks")
    return candidates[0]


class TimeSpan:
    """The stretch of time that a file's packets cover, over all of its tracks."""

    def __init__(self) -> None:
        self._start_s, self._end_s = inf, -inf

    def add(self, packet: av.Packet) -> None:
        at = packet.dts if packet.pts is None else packet.pts
        # A timecode's packet spans the whole clip even if the file is cut short, so skip it.
        if at is not None and packet.stream.type != "data":
            unit_s = float(packet.time_base)
            self._start_s = min(self._start_s, at * unit_s)
            self._end_s = max(self._end_s, (at + (packet.duration or 0)) * unit_s)

    @property
    def seconds(self) -> float:
        return max(0, self._end_s - self._start_s)

    def check_whole(self, file: bytes, container: InputContainer) -> None:
        """Raise if the file states that it holds more than its packets do."""
        found_s = self.seconds
        stated_s = _stated_seconds(file, container)
        # A piece of a stream starts late, and some containers count their length from 0.
        missing_s = stated_s - max(found_s, self._end_s)
        if missing_s > _SLACK_S + _SLACK_SHARE * stated_s:
            raise BadRequestError(f"the file is cut short: {found_s:.1f} s of {stated_s:.1f} s")
        # For WAV, AVI, AIFF and AU files, FFmpeg shortens the length to fit the data that is there.
        # So compare the file's size with the size in its header.
        size, samples = stated_size(file), _samples_of_wav(file)
        has_its_samples = bool(samples) and samples.stop <= len(file)
        if len(file) + _HEADER_BYTES < size < _PLACEHOLDER_SIZE and not has_its_samples:
            raise BadRequestError(f"the file is cut short: {len(file):,} of {size:,} bytes")


def longest_pause_s(format: str) -> float:
    """The longest gap between packets that counts as a real pause in this format.

    In a broadcast format, a longer gap means that the clock was changed, so the gap is skipped.
    """
    return CLOCK_JUMP_S if format in BROADCAST_FORMATS else inf


def check_length(seconds: float, limits: MediaConfig) -> None:
    if seconds > limits.max_clip_s:
        cause = f"it lasts {seconds:,.0f} s, and media.max_clip_s is {limits.max_clip_s:g}"
        raise BadRequestError(cause)


def stated_size(file: bytes) -> int:
    """The size in bytes that a WAV, AVI, AIFF or AU file gives for itself, or else 0."""
    match file[:4]:
        case b"RIFF":
            return 8 + int.from_bytes(file[4:8], "little")
        case b"FORM":
            return 8 + int.from_bytes(file[4:8], "big")
        case b".snd":
            return int.from_bytes(file[4:8], "big") + int.from_bytes(file[8:12], "big")
    return 0


def _stated_seconds(file: bytes, container: InputContainer) -> float:
    """The length that the file gives for itself, or 0 where FFmpeg would only guess one."""
    name = container.format.name
    if name == "mp3" and (header := _MP3_FRAME_COUNT.search(file, 0, _MP3_HEADER_BYTES)):
        codec = container.streams.audio[0].codec_context
        return int.from_bytes(header[1], "big") * codec.frame_size / max(1, codec.sample_rate)
    if name in _GUESSED_LENGTH or stated_size(file) >= _PLACEHOLDER_SIZE:
        return 0
    return (container.duration or 0) / av.time_base


def _samples_of_wav(file: bytes) -> range:
    """The byte range of a WAV file's samples, as its header states. `range(0)` for other files."""
    at = 12 if file.startswith(b"RIFF") and file[8:12] == b"WAVE" else len(file)
    while at + 8 <= len(file):
        name, size = file[at : at + 4], int.from_bytes(file[at + 4 : at + 8], "little")
        if name == b"data":
            return range(at + 8, at + 8 + size)
        at += 8 + size + size % 2
    return range(0)


def _outgrew_its_header(file: bytes) -> bool:
    """Whether this is a WAV file whose recorder went on without updating the header."""
    samples = _samples_of_wav(file)
    at = samples.stop + len(samples) % 2
    if not at or at + _HEADER_BYTES > len(file) or stated_size(file) == len(file):
        return False
    fits = at + 8 + int.from_bytes(file[at + 4 : at + 8], "little") <= len(file)
    return not (file.startswith(_TAGS, at) or (fits and _CHUNK_NAME.match(file, at)))
