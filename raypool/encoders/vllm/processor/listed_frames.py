"""Reads a video that is sent as a list of image files, in vLLM's `data:video/jpeg;base64,A,B,C`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from PIL import Image
from vllm.multimodal.media import MediaWithBytes, VideoMediaIO

from raypool.encoders.vllm.processor.video_loader import ChosenFrames
from raypool.errors import BadRequestError
from raypool.media.decode import Media
from raypool.media.sources import FRAMES, from_base64
from raypool.media.timeline import Frame


def count_listed(file: bytes) -> int:
    return file.count(b",", len(FRAMES)) + 1


def sample_listed(media: Media, settings: Mapping[str, Any]) -> ChosenFrames:
    """Choose all frames, or as many as `num_frames` asks for, spread evenly over the list."""
    # The first comma ends the URI's header.
    commas = [comma.start() for comma in re.finditer(b",", media.data)]
    spans = [*pairwise([*commas, len(media.data)])]
    wanted = settings.get("num_frames", -1)
    if not wanted:
        raise BadRequestError("num_frames must be greater than 0, or -1 for all frames")
    count = min(wanted, len(spans)) if wanted > 0 else len(spans)
    chosen = np.linspace(0, len(spans) - 1, count, dtype=int).tolist()
    # vLLM checks the client's timing metadata and fills in the rest, which needs no real frames.
    loader = VideoMediaIO(_BlankFrames(), **{**settings, "num_frames": -1})
    _, metadata = loader.load_base64("video/jpeg", "," * (len(spans) - 1)).media
    metadata["frames_indices"] = [metadata["frames_indices"][index] for index in chosen]

    def load(index: int) -> Frame:
        comma, end = spans[index]
        try:
            file = from_base64(media.data[comma + 1 : end].decode())
            return np.array(replace(media, data=file).image())
        except ValueError as error:
            raise BadRequestError(f"frame {index + 1}: {error}") from None

    def others(shape: tuple[int, ...]) -> Iterator[Frame]:
        for index in chosen[1:]:
            media.on_frame()
            if (frame := load(index)).shape != shape:
                sizes = f"frame {index + 1} is {_size(frame.shape)}, and frame 1 is {_size(shape)}"
                raise BadRequestError(f"a video's frames must have the same shape, but {sizes}")
            yield frame

    first = load(0)
    return ChosenFrames((count, *first.shape), metadata, chain(iter([first]), others(first.shape)))


def _size(shape: tuple[int, ...]) -> str:
    return f"{shape[1]} x {shape[0]}"


class _BlankFrames:
    """Stands in for vLLM's image loader, and gives one pixel for each frame."""

    def load_base64(self, media_type: str, text: str) -> MediaWithBytes:
        return MediaWithBytes(Image.new("RGB", (1, 1)), b"")
