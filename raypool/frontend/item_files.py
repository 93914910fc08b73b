"""One prompt's files, item by item: uuids are resolved, options applied and documents paged."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from raypool.errors import BadRequestError, RaypoolError, about_item
from raypool.frontend.uuids import Uuids
from raypool.protocol.keys import crowded_key, key_with_options, later_page_key
from raypool.protocol.media import Key, KeyedFile, Modality, Options, Tensors
from raypool.router.client import RouterClient


class ItemFiles:
    """Finds the file behind each of a prompt's items, and the content part that it came in."""

    def __init__(
        self,
        uuids: Uuids,
        options: Mapping[Modality, Options],
        check_pages: Callable[[Sequence[int]], None] = lambda _: None,
        chosen_pages: Mapping[int, int] | None = None,
        is_kept: bool = True,
        crowd_size: int | None = None,
        max_pages: float = math.inf,
    ) -> None:
        """`check_pages` gets each document's page count, and may raise to refuse the request.

        `chosen_pages` has the page's number for each content part that stands for only one page.
        `crowd_size` is as in `ResolvedModel`. `max_pages` is the limit for one whole document.
        """
        self._crowd_size, self._max_pages = crowd_size, max_pages
        self._chosen_pages, self._is_kept = chosen_pages or {}, is_kept
        self.uuids, self._options, self._check_pages = uuids, options, check_pages
        self.by_key: dict[Key, KeyedFile] = {}
        """Each distinct item's file, as of the last `find`."""
        self._documents: list[Key] = []
        """The key that each whole document's first page has in a prompt without a crowd."""
        self._has_crowd_keys = False
        """Whether the last `find` gave the images the keys that they have in a crowd."""
        self._page_counts: dict[Key, int] = {}
        """Each document's page count, by its key in `_documents`."""
        self._part_of: dict[Key, int] = {}
        """For each item's key, the index of the first content part that has the item."""

    async def find(self, router: RouterClient) -> list[KeyedFile]:
        """The files in the prompt's order. Until its pages are counted, a document has one."""
        files, indices, documents = [], [], []
        for index, file in enumerate(await self.uuids.files(router)):
            optioned = self._with_options(file)
            if chosen := self._chosen_pages.get(index):
                items = [self._chosen_page(optioned, chosen, index)]
            else:
                items = [*self._with_later_pages(optioned)]
                documents += [optioned.key] if optioned.page else []
            files += items
            indices += [index] * len(items)
        self._documents, self._has_crowd_keys = documents, False
        if self._crowd_size and self._is_crowd(files, self._crowd_size):
            files, self._has_crowd_keys = (
                [_in_crowd(file, self._crowd_size) for file in files],
                True,
            )
        for file, index in zip(files, indices, strict=True):
            self._part_of.setdefault(file.key, index)
        self.by_key = {file.key: file for file in files}
        self.by_key |= {file.key: file for file in files if file.file is not None}
        return files

    def has_content(self, key: Key) -> bool:
        """Whether the item can be made again. It cannot if it came as a key alone."""
        return self.by_key[key].file is not None

    @property
    def first_pages(self) -> list[Key]:
        """The key of each whole document's first page, as of the last `find`."""
        return [*map(crowded_key, self._documents)] if self._has_crowd_keys else self._documents

    @property
    def has_counted_pages(self) -> bool:
        return self._page_counts.keys() >= set(self._documents)

    def count_pages(self, counts: Sequence[int]) -> None:
        """Record the page count of the document of each of `first_pages`."""
        for key, count in zip(self.first_pages, counts, strict=True):
            if count > self._max_pages:
                cause = f"it has {count:,} pages, but media.max_pages is {self._max_pages}"
                raise self.about(key, BadRequestError(cause))
        self._check_pages(counts)
        self._page_counts = dict(zip(self._documents, counts, strict=True))

    def about(self, key: Key, failure: RaypoolError) -> RaypoolError:
        """The error for the client, which names the item's content part."""
        return about_item(self._part_of[key], failure, self.uuids.kinds)

    def _with_options(self, file: KeyedFile) -> KeyedFile:
        """A request's options apply only to files, as keys and tensors are already processed."""
        own = file.options
        options = own if _is_processed(file) else self._options.get(file.modality, own)
        key = key_with_options(file.key, options)
        return replace(file, key=key, options=options, is_kept=self._is_kept)

    def _is_crowd(self, files: Sequence[KeyedFile], size: int) -> bool:
        """As in vLLM, images that a client has already processed do not count.

        A document counts as a crowd until its pages are counted. Most documents are one, and a page
        in a crowd has the fewest tokens, so no limit refuses it too early.
        """
        return not self.has_counted_pages or sum(map(_is_image_file, files)) >= size

    def _chosen_page(self, file: KeyedFile, number: int, index: int) -> KeyedFile:
        if not file.page:
            cause = BadRequestError("its uuid is that of an image, which has no pages")
            raise about_item(index, cause, self.uuids.kinds)
        key = file.key if number == 1 else later_page_key(file.key, number)
        return replace(file, key=key, page=number)

    def _with_later_pages(self, file: KeyedFile) -> Iterator[KeyedFile]:
        yield file
        count = self._page_counts.get(file.key, 1) if file.page else 1
        for number in range(2, count + 1):
            yield replace(file, key=later_page_key(file.key, number), page=number, pages=count)


def _is_processed(file: KeyedFile) -> bool:
    return file.file is None or isinstance(file.file, Tensors)


def _is_image_file(file: KeyedFile) -> bool:
    return file.modality == "image" and not _is_processed(file)


def _in_crowd(file: KeyedFile, size: int) -> KeyedFile:
    if not _is_image_file(file):
        return file
    return replace(file, key=crowded_key(file.key), options=replace(file.options, among=size))
