"""Every URL here leads to a server that the test starts on loopback."""

import asyncio
import base64
import os
import socket
import ssl
import tracemalloc
from contextlib import closing, suppress
from functools import partial

import aiohttp
import numpy as np
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from raypool import BadRequestError
from raypool.config import MediaConfig
from raypool.errors import about_item
from raypool.media import fetch, sources
from raypool.media.limits import Allowance

FILE = bytes(range(256))
B64 = base64.b64encode(FILE).decode()
DEFAULT, LOCAL = MediaConfig(), MediaConfig(allow_private_hosts=True)
SIGNED = "/echo/a%40b%7e//c%2Fd.png?sig=a%2Bb%3d&path=x%2Fy&flag"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(fetch, "RETRY_WAITS_S", (0, 0, 0))


def read(source, config):
    return sources.read(source, Allowance(config))


@pytest.mark.parametrize(
    "uri",
    [
        f"data:image/png;base64,{B64}",
        f"DATA:text/plain;charset=utf-8;BASE64,{B64.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(FILE).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:video/webm;codecs=vp8,opus;base64,{B64}",
        f'data:video/mp4; codecs="avc1.42E01E, mp4a.40.2"; base64,{B64}',
        "data:image/png," + "".join(f"%{byte:02x}" for byte in FILE),
    ],
    ids=["plain", "unpadded", "wrapped", "url-safe", "codecs", "quoted codecs", "percent"],
)
async def test_data_uris_as_clients_write_them(uri):
    assert await read(uri, DEFAULT) == FILE


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,a?b!", "not valid base64"),
        ("photo.jpg", "expected a data:, http"),
        ("/9j/" + B64, "this is base64 alone; put `data:"),
        ("iVBORw0KGg" + B64, "this is base64 alone"),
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


@pytest.mark.parametrize("url", ["file://./media/a.png", "file://media/a.png", "file:media/a.png"])
async def test_a_file_url_may_be_relative(tmp_path, monkeypatch, url):
    (tmp_path / "media").mkdir()
    (tmp_path / "media" / "a.png").write_bytes(FILE)
    monkeypatch.chdir(tmp_path)
    assert await read(url, MediaConfig(allowed_paths=[tmp_path / "media"])) == FILE


@pytest.fixture
async def site():
    async def handle(request):
        visits.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=FILE)
            case "/redirect":
                raise web.HTTPFound(request.query.get("to", "/redirect"))
            case "/huge":
                response = web.StreamResponse(headers={"Content-Length": str(1 << 40)})
                await response.prepare(request)
                await asyncio.sleep(30)
            case "/endless":
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(FILE)
                    await asyncio.sleep(0.001)
            case "/copy":
                return web.Response(body=FILE, status=203, headers={"X-Long": "x" * 9000})
            case "/hops":
                left = int(request.query["n"])
                raise web.HTTPFound(f"/hops?n={left - 1}" if left else "/image")
            case "/flaky" | "/cut" | "/dropped" if visits.count(request.path) > 1:
                return web.Response(body=FILE)
            case "/flaky" | "/down":
                return web.Response(status=503, headers=request.query)
            case "/cut" | "/dropped":
                if request.path == "/cut":
                    response = web.StreamResponse(headers={"Content-Length": str(len(FILE))})
                    await response.prepare(request)
                    await response.write(FILE[:200])
                    await asyncio.sleep(0.05)
                request.transport.close()
            case "/signed":
                return web.Response(status=302, headers={"Location": SIGNED})
            case path if path.startswith("/echo"):
                return web.Response(text=request.raw_path)
            case "/host":
                return web.Response(text=request.headers["Host"])
            case "/slow":
                await asyncio.sleep(30)
        raise web.HTTPNotFound

    visits, app = [], web.Application()
    app.router.add_get("/{name:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        server.visits, server.url = visits, f"http://127.0.0.1:{server.port}"
        yield server


async def test_private_addresses_are_not_dialled_by_default(site):
    for url in (site.url, site.url.replace("127.0.0.1", "localhost")):
        with pytest.raises(BadRequestError, match="not a public address"):
            await read(f"{url}/image", DEFAULT)
    assert site.visits == []


@pytest.mark.parametrize("allows_private", [False, True])
async def test_a_listed_host_may_be_private_and_leads_to_no_other(site, allows_private):
    config = MediaConfig(allow_private_hosts=allows_private, allowed_domains=["127.0.0.1"])
    assert await read(f"{site.url}/redirect?to=/image", config) == FILE
    with pytest.raises(BadRequestError, match=r"localhost is not in media\.allowed_domains"):
        await read(f"{site.url}/redirect?to=http://localhost:{site.port}/image", config)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/gone", "status 404"),
        ("/redirect", "more than 20 redirects"),
        ("/slow", "media.fetch_timeout_s"),
        ("/image", "media.max_image_size"),
        ("/huge", "media.max_image_size"),
        ("/endless", "media.max_image_size"),
        ("/redirect?to=file:///image", "cannot be fetched"),
    ],
)
async def test_a_failed_fetch_names_its_cause(site, path, cause):
    timeout_s = 0.05 if path == "/slow" else 30
    config = MediaConfig(allow_private_hosts=True, max_image_size=100, fetch_timeout_s=timeout_s)
    with pytest.raises(BadRequestError, match=cause):
        await read(site.url + path, config)


async def test_a_url_goes_out_as_given(site):
    sent = {SIGNED: SIGNED, "/signed": SIGNED, "/echo/ü 100%.png#top": "/echo/%C3%BC%20100%25.png"}
    for given, expected in sent.items():
        assert await read(site.url + given, LOCAL) == expected.encode()


@pytest.mark.parametrize("path", ["/flaky", "/cut", "/dropped", "/copy", "/hops?n=10"])
async def test_an_odd_or_briefly_failing_host_is_served(site, path):
    config = MediaConfig(allow_private_hosts=True, max_total_size=len(FILE))
    assert await read(site.url + path, config) == FILE


@pytest.mark.parametrize(
    ("path", "status", "tries"),
    [("/down", 502, 4), ("/down?Retry-After=3600", 502, 1), ("/gone", 400, 1)],
)
async def test_only_a_host_that_is_down_gets_a_status_that_clients_retry(site, path, status, tries):
    with pytest.raises(BadRequestError) as caught:
        await read(site.url + path, LOCAL)
    named = about_item(0, caught.value)
    assert isinstance(named, BadRequestError) and (named.status, len(site.visits)) == (
        status,
        tries,
    )


async def test_a_proxy_is_opt_in_and_leads_to_no_private_address(site, monkeypatch):
    """The site stands in for the proxy, and for every host behind it."""

    async def look_up(host, port):
        if host == "unknown.test":
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return [(0, 0, 0, "", ("127.0.0.3" if host == "public.test" else "127.0.0.2", port))]

    monkeypatch.setenv("HTTP_PROXY", site.url)
    assert await read(f"{site.url}/echo", LOCAL) == b"/echo"
    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    monkeypatch.setattr(fetch, "is_public", lambda host: host == "127.0.0.3")
    config = MediaConfig(proxy=site.url)

    assert await read("http://public.test/echo", config) == b"http://127.0.0.3/echo"
    assert await read("http://public.test:81/host", config) == b"public.test:81"
    for url in (
        "http://private.test/echo",
        "http://public.test/redirect?to=http://private.test/echo",
    ):
        with pytest.raises(BadRequestError, match=r"127\.0\.0\.2 is not a public address"):
            await read(url, config)
    with pytest.raises(BadRequestError, match=r"list it in media\.allowed_domains"):
        await read("http://unknown.test/image", config)
    listed = MediaConfig(proxy=site.url, allowed_domains="Unknown.test")
    assert await read("http://unknown.test/image", listed) == FILE
    assert site.visits == ["/echo", "/echo", "/host", "/redirect", "/image"]


async def test_a_tunnel_goes_to_the_checked_address_and_checks_the_names_certificate(monkeypatch):
    authority, tunnels = trustme.CA(), []
    authority.issue_cert("public.test").configure_cert(
        tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    )
    authority.configure_trust(trust := ssl.create_default_context())

    async def proxy_and_host(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[1])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with closing(writer), suppress(OSError):
            await writer.start_tls(tls)
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 256\r\n\r\n" + FILE)

    async def look_up(host, port):
        return [(0, 0, 0, "", ("127.0.0.3", port))]

    async with await asyncio.start_server(proxy_and_host, "127.0.0.1") as proxy:
        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
        monkeypatch.setattr(fetch, "is_public", lambda host: host == "127.0.0.3")
        monkeypatch.setattr(aiohttp, "TCPConnector", partial(aiohttp.TCPConnector, ssl=trust))
        config = MediaConfig(proxy=f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        assert await read("https://public.test/image", config) == FILE
        with pytest.raises(BadRequestError, match="certificate"):
            await read("https://other.test/image", config)
    assert tunnels == [b"127.0.0.3:443"] * 2


async def test_a_proxy_that_refuses_is_named_without_its_password(site):
    config = MediaConfig(proxy=site.url.replace("//", "//me:secret@"), allow_private_hosts=True)
    with pytest.raises(BadRequestError, match=r"media\.proxy answered with status 40.$"):
        await read("https://public.test/image", config)


@pytest.fixture
def names(monkeypatch):
    """A resolver that knows these names alone. The site's address counts as public."""
    names = {"public.test": ["127.0.0.1"], "private.test": ["127.0.0.2"]}

    async def resolve(self, host, port=0, family=0):
        address = names[host].pop(0) if len(names[host]) > 1 else names[host][0]
        found = {"hostname": host, "host": address, "port": port, "family": socket.AF_INET}
        return [found | {"proto": 0, "flags": socket.AI_NUMERICHOST}]

    monkeypatch.setattr("aiohttp.connector.DefaultResolver.resolve", resolve)
    monkeypatch.setattr(fetch, "is_public", lambda host: host == "127.0.0.1")
    return names


async def test_the_address_is_checked_where_it_is_dialled_and_after_each_redirect(site, names):
    public, private = (f"http://{name}:{site.port}" for name in names)
    assert await read(f"{public}/redirect?to=/image", DEFAULT) == FILE
    redirects = [f"{public}/redirect?to={to}/image" for to in (private, "http://127.0.0.2")]
    for url in (f"{private}/image", *redirects):
        with pytest.raises(BadRequestError, match=r"127\.0\.0\.2 is not a public address"):
            await read(url, DEFAULT)


async def test_a_name_that_changes_its_address_gains_nothing(site, names):
    names["public.test"] = ["127.0.0.1", "127.0.0.2"]
    url = f"http://public.test:{site.port}/image"
    assert await read(url, DEFAULT) == FILE
    with pytest.raises(BadRequestError, match="not a public address"):
        await read(url, DEFAULT)


def test_which_addresses_are_public():
    private = "10.0.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1"
    wrapped = "::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1:: ::127.0.0.1"
    assert not any(map(fetch.is_public, f"{private} {wrapped}".split()))
    assert all(map(fetch.is_public, ["1.2.3.4", "2600::1", "64:ff9b::102:304"]))


async def test_an_oversized_data_uri_or_file_is_refused_without_being_read(tmp_path):
    uri, path = "data:;base64," + "A" * (8 << 20), tmp_path / "large"
    path.write_bytes(bytes(8 << 20))
    tracemalloc.start()
    for source in (uri, path):
        with pytest.raises(BadRequestError, match=r"media\.max_image_size"):
            await read(source, MediaConfig(max_image_size="4MiB"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


async def test_an_image_of_exactly_the_limit_passes_and_a_requests_images_add_up():
    allowance = Allowance(MediaConfig(max_image_size=256, max_total_size=600))
    for payload in (B64, base64.encodebytes(FILE).decode()):
        assert await sources.read(f"data:;base64,{payload}", allowance) == FILE
    with pytest.raises(BadRequestError, match=r"media\.max_total_size"):
        await sources.read(FILE, allowance)


async def test_a_pipe_and_an_array_of_floats_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadRequestError, match="not a regular file"):
        await read(tmp_path / "pipe", DEFAULT)
    with pytest.raises(BadRequestError, match=r"expected a uint8 array.*got float64\[8, 8, 3\]"):
        await read(np.zeros((8, 8, 3)), DEFAULT)
