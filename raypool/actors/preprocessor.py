"""Turns an image's file into its layout and its pixels."""

from typing import Any

import cloudpickle
import numpy as np

from raypool.actors.base import Actor
from raypool.encoders.registry import create_backend
from raypool.errors import BadRequestError, RaypoolError
from raypool.media.decode import Media
from raypool.types import Layout, Resolved


class Preprocessor(Actor):
    _decoded = 0

    async def start(self, resolved: Resolved) -> None:
        self._vocab_size = resolved.vocab_size
        self._backend = await self._on_thread(create_backend, resolved)

    async def prepare(self, file: bytes) -> tuple[tuple[Layout, int], Any]:
        """The layout and the size, then the pixels, a return value that the router leaves shut."""
        self._decoded += 1
        layout, pickled = await self._on_thread(self._preprocess, file)
        return (layout, len(pickled)), np.frombuffer(pickled, np.uint8)  # read without a copy

    def _preprocess(self, file: bytes) -> tuple[Layout, bytes]:
        try:
            result = self._backend.preprocess(Media(file))
        except ValueError as error:
            raise BadRequestError(str(error)) from None
        if not all(0 <= token < self._vocab_size for token in result.layout.tokens or ()):
            raise RaypoolError("the backend's `tokens` has an id outside the model's vocabulary")
        return result.layout, cloudpickle.dumps(result.item)

    async def status(self) -> dict[str, Any]:
        return {"images_decoded": self._decoded}
