"""Media uuids. A uuid that comes without content stands for a file that was sent earlier."""

from collections.abc import Sequence
from typing import Self

from raypool.errors import BadRequestError, about_item
from raypool.protocol.keys import MIN_UUID_LENGTH, is_private_name, scoped_name
from raypool.protocol.media import Key, KeyedFile, Modality, PromptMedia
from raypool.router.client import RouterClient

_NOT_PRIVATE = (
    "another client could use the same uuid, so it cannot stand alone; send the content, and from "
    f"then on use an API key, a cache_salt, or a uuid of at least {MIN_UUID_LENGTH} characters"
)


class Uuids:
    """Resolves each item of one prompt to its file, which may be named only by a uuid."""

    def __init__(
        self,
        names: Sequence[str | None],
        sent: Sequence[KeyedFile | None],
        kinds: Sequence[str] = (),
    ) -> None:
        """Each argument has an entry per item: its scoped uuid or `None`, its file, its kind."""
        self.kinds = kinds
        self._images = [*zip(names, sent, strict=True)]
        self._with_content = [(name, file) for name, file in self._images if name and file]

    @classmethod
    def of(cls, media: PromptMedia, api_key: str | None, sent: Sequence[KeyedFile | None]) -> Self:
        """Scope a prompt's uuids. One that other clients could use holds only in this prompt."""
        scope, kinds = (api_key, media.cache_salt), [part.kind for part in media.parts]
        own: dict[tuple[str | None, Modality], dict[Key, KeyedFile]] = {}
        for part, file in zip(media.parts, sent, strict=True):
            if file:
                own.setdefault((part.uuid, part.modality), {})[file.key] = file
        names: list[str | None] = [None] * len(sent)
        files = [*sent]
        for index, part in enumerate(media.parts):
            if part.uuid is not None and is_private_name(part.uuid, *scope):
                names[index] = scoped_name(part.uuid, *scope, part.modality)
            elif files[index] is None:
                if len(found := own.get((part.uuid, part.modality), {})) != 1:
                    raise about_item(index, BadRequestError(_NOT_PRIVATE), kinds)
                (files[index],) = found.values()
        return cls(names, files, kinds)

    async def files(self, router: RouterClient) -> list[KeyedFile]:
        """Return every item's file. Content that came with a uuid wins over the stored file."""
        alone = [*dict.fromkeys(name for name, file in self._images if name and not file)]
        found: dict[str | None, KeyedFile | BadRequestError] = {}
        if alone:
            if any(name in alone for name, _ in self._with_content):
                await self.remember(router)  # the prompt refers to one of its own items
            found |= zip(alone, await router.find_named(alone), strict=True)
        files = []
        for index, (name, sent) in enumerate(self._images):
            if isinstance(file := sent or found[name], BadRequestError):
                raise about_item(index, file, self.kinds)
            files.append(file)
        return files

    async def remember(self, router: RouterClient) -> None:
        if self._with_content:
            await router.remember_named(self._with_content)
