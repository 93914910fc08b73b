"""A request's first stage: turns its media, in whatever form, into files and keys."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from weakref import WeakSet

import ray

from raypool.errors import BadRequestError, OverloadedError, RaypoolError, about_item, about_prompt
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
from raypool.protocol.media import (
    SMALL_BYTES,
    Cached,
    Key,
    KeyedFile,
    Layouts,
    Part,
    PromptMedia,
    Tensors,
)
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
        has_crowds = resolved.max_items.get("image", 0) >= (resolved.crowd_size or 0)
        self._crowd_size = resolved.crowd_size if has_crowds else None
        self._pool, self._max_held = pool, resolved.config.server.max_pending_size
        self._has_several_clients = resolved.config.server.has_several_clients
        self._has_priorities = resolved.config.engine.args.get(Flag.SCHEDULING_POLICY) == "priority"
        self._holding = WeakSet[Allowance]()
        """The allowances of the requests that hold files. The set is weak, because a background
        response may read files after its request's clean-up has run."""

    async def read(self, media: PromptMedia, request: RequestContext) -> RequestMedia:
        """Fetch and hash every item of one prompt, except those that `read_ahead` has read."""
        allowance = self._allowance_of(request)
        allowance.count(sum(id(part) not in request.files for part in media.parts))
        sender = self._sender_of(request)
        files = await self._files_of(media.parts, range(len(media.parts)), request)
        uuids = Uuids.of(media, request.api_key, files)
        check_pages = partial(self._check_pages, media, allowance)
        priority = request.priority if self._has_priorities else 0
        chosen = {index: part.page for index, part in enumerate(media.parts) if part.page}
        crowd_size = self._crowd_size if media.is_one_prompt else None
        items = ItemFiles(
            uuids,
            media.options,
            check_pages,
            chosen,
            request.keeps_media,
            crowd_size,
            self._media.max_pages,
        )
        client = None if sender is None else Sender(self._pool, sender)
        found = RequestMedia(self._pool, items, client, priority)

        @request.cleanup.callback
        def count_pixels() -> None:
            request.pixel_bytes += found.held.made_bytes

        return found

    async def read_ahead(self, parts: Sequence[Part], request: RequestContext) -> None:
        """Fetch and hash the items of all a request's prompts. The request must hold these parts.

        A file that several parts have, such as a PDF of which each is a page, is read once.
        """
        self._allowance_of(request).count(len(parts))
        firsts: dict[Hashable, int] = {}
        origins = [firsts.setdefault(_origin(part), index) for index, part in enumerate(parts)]
        files = await self._files_of(parts, firsts.values(), request)
        uses = Counter(origins)
        by_index = {
            index: await _shared(file, uses[index]) if file else None
            for index, file in zip(firsts.values(), files, strict=True)
        }
        pairs = zip(parts, origins, strict=True)
        request.files = {id(part): by_index[origin] for part, origin in pairs}

    async def _files_of(
        self, parts: Sequence[Part], indices: Iterable[int], request: RequestContext
    ) -> list[KeyedFile | None]:
        """The files of the parts at these indices. A part that has only a uuid has none."""
        allowance, kinds = self._allowance_of(request), [part.kind for part in parts]

        async def one(index: int) -> KeyedFile | None:
            if id(part := parts[index]) in request.files:
                return request.files[id(part)]
            if part.source is None and part.uuid is not None:
                return None
            if isinstance(part.source, Cached):
                return KeyedFile(part.source.key, None, 0, part.modality)
            if isinstance(part.source, Tensors):
                identified = await self._identify(part.source, self._sender_of(request))
                return KeyedFile(*identified, len(part.source), part.modality)
            try:
                file = await read(part.source, allowance.of(part.modality))
            except RaypoolError as error:
                if part.prompt_name:  # the other parts may be those of other prompts
                    raise about_prompt(part.prompt_name, error) from None
                raise about_item(index, error, kinds) from None
            return await self._keyed(file, part)

        began = time.perf_counter()
        if parts and not self._pool.waits:
            self._holding.add(allowance)
            request.cleanup.callback(self._holding.discard, allowance)
        files = await gather_or_cancel(map(one, indices))
        if any(id(part) not in request.files for part in parts):
            self._pool.events.observe(time.perf_counter() - began, "stage_seconds", "fetch")
        return files

    async def _keyed(self, file: bytes, part: Part) -> KeyedFile:
        hashing = partial(self._keys.key, file, part.modality)
        is_quick = self._keys.is_quick(file, part.modality)
        key = hashing() if is_quick else await asyncio.to_thread(hashing)
        if part.is_document:
            key = first_page_key(key, self._media.page_dpi, self._media.page_pixels)
        return KeyedFile(key, file, len(file), part.modality, page=1 if part.is_document else None)

    def _allowance_of(self, request: RequestContext) -> Allowance:
        request.allowance = request.allowance or Allowance(self._media, self._check_downloads)
        return request.allowance

    def _sender_of(self, request: RequestContext) -> str | None:
        return sender_of(request.api_key) if self._has_several_clients else None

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


async def _shared(file: KeyedFile, uses: int) -> KeyedFile:
    """Put a large file that several prompts have into the object store, or each would do so."""
    if uses == 1 or file.nbytes < SMALL_BYTES:
        return file
    stored = await asyncio.to_thread(ray.put, file.file)
    return replace(file, file=stored, pages=uses if file.page else 1)


def _origin(part: Part) -> Hashable:
    """Something that is equal for two parts only if they have the same file."""
    source = part.source if isinstance(part.source, str | bytes | PurePath) else id(part.source)
    return source, part.kind
