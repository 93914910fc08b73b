"""The uuids of one prompt's images. One that comes alone stands for a file that came earlier."""

from collections.abc import Sequence

from raypool.errors import BadRequestError, about_item
from raypool.router.client import RouterClient
from raypool.types import Keyed


class Names:
    def __init__(
        self,
        names: Sequence[str | None],
        sent: Sequence[Keyed | None],
        kinds: Sequence[str] = (),
    ) -> None:
        """For each image: its scoped uuid and its file, where those were sent, and its kind."""
        self.kinds = kinds
        self._images = [*zip(names, sent, strict=True)]
        self._with_content = [(name, file) for name, file in self._images if name and file]

    async def files(self, router: RouterClient) -> list[Keyed]:
        """Every image's file. Content that came with a uuid always wins."""
        alone = [*dict.fromkeys(name for name, file in self._images if name and not file)]
        found: dict[str | None, Keyed | BadRequestError] = {}
        if alone:
            if any(name in alone for name, _ in self._with_content):
                await self.remember(router)  # the prompt refers to one of its own images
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
