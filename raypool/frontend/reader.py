"""A request's first stage: turns its media, in whatever form, into files and keys."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from raypool.errors import BadRequestError, OverloadedError, RaypoolError, about_item
from raypool.frontend.context import RequestContext
from raypool.frontend.file_keys import FileKeys
from raypool.frontend.item_files import ItemFiles
from raypool.frontend.media import RequestMedia
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.sender import Sender
from raypool.frontend.uuids import Uuids
from raypool.media.limits import Allowance
from raypool.media.sources import read
from raypool.protocol.keys import first_page_key, tensors_key
from raypool.protocol.media import Cached, Key, KeyedFile, Layouts, Part, PromptMedia, Tensors
from raypool.protocol.pool import PoolInfo
from raypool.router.policy.clients import sender_of
from raypool.router.records import ClientRecords
from raypool.runtime.calls import gather_or_cancel
from raypool.vllm_compat.names import Flag


class MediaReader:
    """Fetches and hashes the media of a front end's requests, within the pool's limits."""

    def __init__(self, info: PoolInfo, pool: PoolClient) -> None:
        resolved = info.resolved
        self._keys, self._media = FileKeys(resolved, info.preloaded), resolved.config.media
        self._fingerprint = resolved.fingerprint
        self._pool, self._max_held = pool, resolved.config.server.max_pending_size
        self._has_several_clients = resolved.config.server.has_several_clients
        self._has_priorities = resolved.config.engine.args.get(Flag.SCHEDULING_POLICY) == "priority"
        self._holding = WeakSet[Allowance]()
        """The allowances of the requests that hold files. The set is weak, because a background
        response may read files after its request's clean-up has run."""

    async def read(self, media: PromptMedia, request: RequestContext) -> RequestMedia:
        """Fetch and hash every item of one prompt."""
        allowance = request.allowance or Allowance(self._media, self._check_downloads)
        request.allowance = allowance
        allowance.count(len(kinds := [part.kind for part in media.parts]))
        sender = sender_of(request.api_key) if self._has_several_clients else None

        async def one(index: int, part: Part) -> KeyedFile | None:
            if part.source is None and part.uuid is not None:
                return None
            if isinstance(part.source, Cached):
                return KeyedFile(part.source.key, None, 0, part.modality)
            if isinstance(part.source, Tensors):
                return KeyedFile(
                    *await self._identify(part.source, sender), len(part.source), part.modality
                )
            try:
                file = await read(part.source, allowance.of(part.modality))
            except RaypoolError as error:
                raise about_item(index, error, kinds) from None
            hashing = partial(self._keys.key, file, part.modality)
            is_quick = self._keys.is_quick(file, part.modality)
            key = hashing() if is_quick else await asyncio.to_thread(hashing)
            if part.is_document:
                key = first_page_key(key, self._media.page_dpi, self._media.page_pixels)
            return KeyedFile(
                key, file, len(file), part.modality, page=1 if part.is_document else None
            )

        began = time.perf_counter()
        if media.parts and not self._pool.waits:
            self._holding.add(allowance)
            request.cleanup.callback(self._holding.discard, allowance)
        files = await gather_or_cancel(one(*pair) for pair in enumerate(media.parts))
        if files:
            self._pool.events.observe(time.perf_counter() - began, "stage_seconds", "fetch")
        uuids = Uuids.of(media, request.api_key, files)
        check_pages = partial(self._check_pages, media, allowance)
        priority = request.priority if self._has_priorities else 0
        items = ItemFiles(uuids, media.options, check_pages)
        client = None if sender is None else Sender(self._pool, sender)
        found = RequestMedia(self._pool, items, client, priority)

        @request.cleanup.callback
        def count_pixels() -> None:
            request.pixel_bytes += found.pixel_bytes

        return found

    def _check_pages(self, media: PromptMedia, allowance: Allowance, pages: Sequence[int]) -> None:
        """Apply the limits on images again, now that each document's pages are counted."""
        images = sum(part.modality == "image" for part in media.parts) + sum(pages) - len(pages)
        if media.max_images is not None and images > media.max_images:
            raise BadRequestError(
                f"{images} pages and images, but one prompt may have at most {media.max_images} "
                "(the model's limit, or limit_mm_per_prompt)"
            )
        allowance.count_pages(sum(pages), len(pages))

    def _check_downloads(self) -> None:
        """Refuse a download while this front end's requests hold too many bytes of files.

        The router cannot do this: it admits an item by its key, which comes from the file's bytes.
        """
        if not self._pool.waits and sum(a.spent for a in self._holding) > self._max_held:
            limit = f"server.max_pending_size ({self._max_held.human_readable()})"
            raise OverloadedError(f"the files being fetched or served exceed {limit}; try later")

    async def _identify(self, tensors: Tensors, sender: str | None) -> tuple[Key, Tensors]:
        """Key tensors by their own hash, or by the item that the pool rendered them from."""
        key = await asyncio.to_thread(tensors_key, self._fingerprint, tensors.data, tensors.span)
        origin = await self._pool.ask_router(ClientRecords.origin, key, sender)
        return (origin[0], replace(tensors, layout=origin[1])) if origin else (key, tensors)

    async def remember_rendered(
        self, layouts: Layouts, tensors: Sequence[str], spans: Sequence[Sequence[int]]
    ) -> None:
        """Tell the router that these tensors were rendered from these items."""

        def keys() -> Iterator[Key]:
            for data, span in zip(tensors, spans, strict=True):
                yield tensors_key(self._fingerprint, data, span)

        origins = await asyncio.to_thread(lambda: dict(zip(keys(), layouts, strict=True)))
        await self._pool.ask_router(ClientRecords.remember_rendered, origins)
