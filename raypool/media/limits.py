"""Counts a request's images and bytes against `media`'s limits, before they are allocated."""

import threading
from collections.abc import Callable

from raypool.config import MediaConfig
from raypool.errors import BadRequestError


class Allowance:
    """Shared by the images of one request, which are read at once and on several threads."""

    def __init__(self, config: MediaConfig, on_download: Callable[[], None] = lambda: None) -> None:
        """`on_download` hears of each piece that is fetched, and may refuse to go on."""
        self.config, self.on_download = config, on_download
        self.spent = self._images = 0
        self._lock = threading.Lock()

    def count(self, images: int) -> None:
        self._images += images
        if self._images > (limit := self.config.max_images):
            raise BadRequestError(f"{self._images} images, but media.max_images is {limit}")

    def check(self, image_bytes: int) -> None:
        if image_bytes > (limit := self.config.max_image_size):
            raise BadRequestError(f"larger than media.max_image_size ({limit.human_readable()})")

    def spend(self, nbytes: int, so_far: int = 0) -> None:
        """Take `nbytes` more for an image that has `so_far` already."""
        self.check(so_far + nbytes)
        with self._lock:
            self.spent += nbytes
        if self.spent > (limit := self.config.max_total_size):
            raise BadRequestError(
                f"the request's images exceed media.max_total_size ({limit.human_readable()})"
            )
