"""Every URL here leads to a server that the test starts on loopback."""

import asyncio
import base64

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from raypool import BadRequestError
from raypool.config import MediaConfig
from raypool.media.sources import read

FILE = bytes(range(256))
B64 = base64.b64encode(FILE).decode()
DEFAULT = MediaConfig()


@pytest.mark.parametrize(
    "uri",
    [
        f"data:image/png;base64,{B64}",
        f"DATA:text/plain;charset=utf-8;BASE64,{B64.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(FILE).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        "data:image/png," + "".join(f"%{byte:02x}" for byte in FILE),
    ],
    ids=["plain", "unpadded", "wrapped", "url-safe", "percent"],
)
async def test_data_uris_as_clients_write_them(uri):
    assert await read(uri, DEFAULT) == FILE


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,a?b!", "not valid base64"),
        ("photo.jpg", "expected a data:, http"),
        (5, "expected a data:, http"),
        (f"data:;base64,{B64}", r"larger than media.max_image_size \(100B\)"),
    ],
)
async def test_a_bad_source_names_its_cause(source, cause):
    with pytest.raises(BadRequestError, match=cause):
        await read(source, MediaConfig(max_image_size=100))


async def test_file_urls_stay_under_the_allowed_paths(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (inside := allowed / "a b.png").write_bytes(FILE)
    (outside := tmp_path / "outside.png").write_bytes(FILE)
    (link := allowed / "link.png").symlink_to(outside)
    config = MediaConfig(allowed_paths=[allowed])

    assert await read(inside.as_uri(), config) == FILE
    refused = [(inside.as_uri(), DEFAULT), (outside.as_uri(), config), (link.as_uri(), config)]
    for url, media in [*refused, (f"{allowed.as_uri()}/../outside.png", config)]:
        with pytest.raises(BadRequestError, match=r"not under media\.allowed_paths"):
            await read(url, media)


@pytest.fixture
async def site():
    async def handle(request):
        visits.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=FILE)
            case "/redirect":
                raise web.HTTPFound(request.query.get("to", "/redirect"))
            case "/slow":
                await asyncio.sleep(30)
        raise web.HTTPNotFound

    visits, app = [], web.Application()
    app.router.add_get("/{name}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        server.visits, server.url = visits, f"http://127.0.0.1:{server.port}"
        yield server


async def test_private_addresses_are_not_dialled_by_default(site):
    for url in (site.url, site.url.replace("127.0.0.1", "localhost")):
        with pytest.raises(BadRequestError, match="not a public address"):
            await read(f"{url}/image", DEFAULT)
    assert site.visits == []


async def test_allowed_domains_hold_across_redirects(site):
    config = MediaConfig(allow_private_hosts=True, allowed_domains=["127.0.0.1"])
    assert await read(f"{site.url}/redirect?to=/image", config) == FILE
    with pytest.raises(BadRequestError, match=r"localhost is not in media\.allowed_domains"):
        await read(f"{site.url}/redirect?to=http://localhost:{site.port}/image", config)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/gone", "status 404"),
        ("/redirect", "more than 5 redirects"),
        ("/slow", "media.fetch_timeout_s"),
        ("/image", "media.max_image_size"),
    ],
)
async def test_a_failed_fetch_names_its_cause(site, path, cause):
    timeout_s = 0.05 if path == "/slow" else 30
    config = MediaConfig(allow_private_hosts=True, max_image_size=100, fetch_timeout_s=timeout_s)
    with pytest.raises(BadRequestError, match=cause):
        await read(site.url + path, config)
