"""Which uuids the pool remembers, and which may come alone."""

import pytest

from raypool import BadRequestError
from raypool.frontend.uuids import Uuids
from raypool.protocol.media import KeyedFile, Part, PromptMedia

A, B = KeyedFile("a", b"a"), KeyedFile("b", b"b")


def names(uuid, *files, api_key=None, salt=None):
    parts = [Part(file and file.file, uuid) for file in files]
    return Uuids.of(PromptMedia(parts, cache_salt=salt), api_key, files)


@pytest.mark.parametrize("files", [[None], [A, B, None]])
@pytest.mark.parametrize("uuid", ["shot-1", "", "x" * 21])
def test_a_short_uuid_without_a_key_or_a_salt_cannot_come_alone(uuid, files):
    with pytest.raises(BadRequestError, match=r"send the content.*API key, a cache_salt.* 22 "):
        names(uuid, *files, salt="")


async def test_a_short_uuid_holds_within_its_prompt_and_reaches_no_router():
    own = names("shot-1", None, A, None)
    assert await own.files(router=None) == [A, A, A]
    await own.remember(router=None)


@pytest.mark.parametrize(
    ("uuid", "scope"), [("x" * 22, {}), ("shot-1", {"api_key": "k"}), ("shot-1", {"salt": "s"})]
)
async def test_any_other_uuid_is_looked_up(uuid, scope):
    with pytest.raises(AttributeError, match="find_named"):
        await names(uuid, None, **scope).files(router=None)
