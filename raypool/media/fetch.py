"""Downloads a media file, from only the hosts that the config's `media` section allows."""

import asyncio
import re
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from string import punctuation
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp import AddrInfoType
from yarl import URL

from raypool.config import MediaConfig
from raypool.errors import BadRequestError, TransientError
from raypool.media.limits import Allowance

RETRY_WAITS_S = (0.2, 0.8, 2.0)
_MAX_REDIRECTS, _MAX_HEADER_BYTES = 20, 256 << 10
_REDIRECTS = (301, 302, 303, 307, 308)
_NAT64 = IPv6Network("64:ff9b::/96")
_SENDABLE = "".join(set(punctuation) - set('"<>'))
# Some image hosts refuse a library's default agent. Images gain nothing from compression, and an
# expanding stream could outrun the size limit.
_HEADERS = {"User-Agent": "raypool", "Accept-Encoding": "identity"}


async def fetch(url: str, allowance: Allowance, retries: bool = True) -> bytes:
    """Download a URL. Transient failures are retried a few times, while time remains."""
    config, now = allowance.config, asyncio.get_running_loop().time
    deadline_s, waits = now() + config.fetch_timeout_s, iter(RETRY_WAITS_S if retries else ())
    while True:
        try:
            async with asyncio.timeout_at(deadline_s):
                return await _try(url, allowance)
        except TimeoutError:
            limit = f"media.fetch_timeout_s ({config.fetch_timeout_s:g})"
            raise TransientError(f"not fetched within {limit}") from None
        except TransientError as error:
            wait_s = max(next(waits, config.fetch_timeout_s), error.retry_after_s)
            if now() + wait_s >= deadline_s:
                raise
        await asyncio.sleep(wait_s)


async def _try(url: str, allowance: Allowance) -> bytes:
    config = allowance.config
    # A proxy is the operator's choice, and usually has a private address.
    factory = None if _allows_private(config) or config.proxy else _public_socket
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=factory),
            headers=_HEADERS,
            proxy=str(config.proxy) if config.proxy else None,
            timeout=aiohttp.ClientTimeout(),
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        ) as session:
            return await _follow(session, url, allowance)
    except BadRequestError:
        raise
    except aiohttp.ClientHttpProxyError as error:
        raise _refused("media.proxy", error.status) from None
    # The text of this exception may contain the proxy's password, so only its `message` is shown.
    except aiohttp.ClientResponseError as error:
        raise BadRequestError(f"cannot be fetched: a bad answer: {error.message}") from None
    except aiohttp.ClientProxyConnectionError as error:
        raise TransientError(f"cannot be fetched: media.proxy is down: {error.strerror}") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        kind = TransientError if _may_pass(error) else BadRequestError
        raise kind(f"cannot be fetched: {error}") from None


def _may_pass(error: Exception) -> bool:
    """Whether the error is transient, so that another try may succeed."""
    if isinstance(cause := getattr(error, "os_error", error), socket.gaierror):
        return cause.errno == socket.EAI_AGAIN
    is_broken = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
    return is_broken and not isinstance(error, aiohttp.ClientSSLError)


async def _follow(session: aiohttp.ClientSession, given: str, allowance: Allowance) -> bytes:
    for _ in range(_MAX_REDIRECTS + 1):
        address = await _check_host(url := _as_given(given), allowance.config)
        async with session.get(**_dialling(url, address), allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                given = urljoin(str(url), response.headers["Location"])
            elif response.status in (200, 201, 203):
                return await _download(response, allowance)
            else:
                who = "media.proxy" if response.status == 407 else url.host
                raise _refused(who, response.status, response.headers.get("Retry-After", ""))
    raise ValueError(f"more than {_MAX_REDIRECTS} redirects")


def _as_given(url: str) -> URL:
    """Parse a URL, and quote only the characters that cannot be sent.

    A signed URL's signature covers the exact spelling of its path, so nothing else may change.
    """
    parts, parsed = urlsplit(url), URL(url)
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ValueError(f"{url!r:.80} is not an http(s) URL with a host")
    target = parts.path + "?" * bool(parts.query) + parts.query
    target = quote(
        re.sub("%(?![0-9A-Fa-f]{2})", "%25", target), _SENDABLE, errors="surrogateescape"
    )
    return URL(f"{parsed.scheme}://{parsed.raw_authority}{target}", encoded=True)


def _allows_private(config: MediaConfig) -> bool:
    """With a list of hosts, no other host is dialled, and the operator vouches for those."""
    return config.allow_private_hosts or bool(config.allowed_domains)


async def _check_host(url: URL, config: MediaConfig) -> str | None:
    """Check that a URL's host is allowed, and return the IP address that the proxy must connect to.

    Returns `None` if there is no proxy, or if the proxy may resolve the name itself.
    """
    domains = {domain.lower() for domain in config.allowed_domains}
    if domains and url.host not in domains:
        raise ValueError(f"{url.host} is not in media.allowed_domains")
    if not config.proxy or _allows_private(config):
        return None
    try:
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port)
    except socket.gaierror as error:
        raise _unchecked(url, error) from None
    addresses = [str(address[0]) for *_, address in found]
    for address in addresses:
        _require_public(address)
    return min(addresses, key=lambda each: ip_address(each).version)  # a proxy may lack IPv6


def _dialling(url: URL, address: str | None) -> dict[str, Any]:
    """The arguments for a request that connects to `address`, but still names the URL's host."""
    if address is None:
        return {"url": url}
    named = {"server_hostname": url.raw_host} if url.scheme == "https" else {}
    return {"url": url.with_host(address), "headers": {"Host": url.host_port_subcomponent}, **named}


def _unchecked(url: URL, error: socket.gaierror) -> BadRequestError:
    return (TransientError if _may_pass(error) else BadRequestError)(
        f"cannot be fetched: {url.host} has no address here ({error.strerror}), so nothing shows "
        "that it is public. If only the proxy can look it up, list it in media.allowed_domains"
    )


def _refused(who: str | None, status: int, retry_after: str = "") -> BadRequestError:
    cause = f"cannot be fetched: {who} answered with status {status}"
    if status < 500 and status not in (408, 425, 429):
        return BadRequestError(cause)
    error = TransientError(cause)
    error.retry_after_s = int(retry_after[:9]) if retry_after.isdecimal() else 0
    return error


async def _download(response: aiohttp.ClientResponse, allowance: Allowance) -> bytes:
    allowance.check(response.content_length or 0)
    data = bytearray()
    try:
        async for chunk in response.content.iter_any():
            allowance.spend(len(chunk), len(data))
            allowance.on_download()
            data += chunk
    except aiohttp.ClientError:
        allowance.spend(-len(data))  # the next try begins anew
        raise
    return bytes(data)


def is_public(host: str) -> bool:
    address = ip_address(host)
    if isinstance(address, IPv6Address):  # three IPv6 ranges lead to IPv4 addresses
        translated = IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _public_socket(target: AddrInfoType) -> socket.socket:
    """Create a socket, unless its target address is private.

    This is the address that is really connected to, so no DNS answer or redirect evades the check.
    """
    family, kind, protocol, _, (host, *_) = target
    _require_public(host)
    return socket.socket(family, kind, protocol)


def _require_public(host: str) -> None:
    if not is_public(host):
        remedy = "name its host in media.allowed_domains, or set media.allow_private_hosts"
        raise ValueError(f"{host} is not a public address; {remedy}")
