"""Counts a request's items and bytes against the `media` limits, before memory is allocated."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.protocol.media import Modality


@dataclass
class _Totals:
    items: int = 0
    pages: int = 0
    nbytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Allowance:
    """Tracks how much of the `media` limits one request has used.

    The request's files share one allowance, and are read concurrently on several threads.
    """

    def __init__(self, config: MediaConfig, on_download: Callable[[], None] = lambda: None) -> None:
        """`on_download` is called for each downloaded chunk, and may raise to stop the download."""
        self.config, self.on_download = config, on_download
        self.modality: Modality = "image"
        self._totals = _Totals()

    def of(self, modality: Modality) -> Self:
        """A view that shares these totals, and applies this modality's limit on a file's size."""
        (view := copy.copy(self)).modality = modality
        return view

    @property
    def spent(self) -> int:
        return self._totals.nbytes

    @property
    def max_file_size(self) -> int:
        return self.config.max_image_size if self.modality == "image" else self.config.max_clip_size

    def count(self, items: int) -> None:
        """Count further items, and raise if the request now has too many."""
        self._totals.items += items
        if self._totals.items > (limit := self.config.max_images):
            raise BadRequestError(f"{self._totals.items} images, but media.max_images is {limit}")

    def count_pages(self, pages: int, documents: int) -> None:
        """Count the pages of some documents, each of which has already been counted as one item."""
        self._totals.pages += pages
        if self._totals.pages > (limit := self.config.max_pages):
            raise BadRequestError(f"{self._totals.pages} pages, but media.max_pages is {limit}")
        self.count(pages - documents)

    def check(self, file_bytes: int) -> None:
        """Raise if one file of this size is too large."""
        if file_bytes > self.max_file_size:
            name = "max_image_size" if self.modality == "image" else "max_clip_size"
            limit = getattr(self.config, name).human_readable()
            raise BadRequestError(f"larger than media.{name} ({limit})")

    def spend(self, nbytes: int, so_far: int = 0) -> None:
        """Count `nbytes` more of a file that already has `so_far` bytes. Raises past a limit."""
        self.check(so_far + nbytes)
        with self._totals.lock:
            self._totals.nbytes += nbytes
        if self.spent > (limit := self.config.max_total_size):
            raise BadRequestError(
                f"the request's files exceed media.max_total_size ({limit.human_readable()})"
            )
