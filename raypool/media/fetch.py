"""Downloads an image, from only the hosts that `media` allows."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import aiohttp
from aiohttp import AddrInfoType
from yarl import URL

from raypool.errors import BadRequestError, PassingError
from raypool.media.limits import Allowance

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_NAT64 = IPv6Network("64:ff9b::/96")
# Some image hosts refuse a library's default agent. Images gain nothing from compression, and an
# expanding stream could outrun the size limit.
_HEADERS = {"User-Agent": "raypool", "Accept-Encoding": "identity"}


async def fetch(url: str, allowance: Allowance) -> bytes:
    config = allowance.config
    factory = None if config.allow_private_hosts else _public_socket
    try:
        async with (
            asyncio.timeout(config.fetch_timeout_s),
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=factory), headers=_HEADERS
            ) as session,
        ):
            return await _follow(session, URL(url), allowance)
    except BadRequestError:
        raise
    except TimeoutError:
        raise PassingError(
            f"not fetched within media.fetch_timeout_s ({config.fetch_timeout_s:g})"
        ) from None
    except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
        raise PassingError(f"cannot be fetched: {error}") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise BadRequestError(f"cannot be fetched: {error}") from None


async def _follow(session: aiohttp.ClientSession, url: URL, allowance: Allowance) -> bytes:
    domains = {domain.lower() for domain in allowance.config.allowed_domains}
    for _ in range(_MAX_REDIRECTS + 1):
        if domains and url.host not in domains:
            raise ValueError(f"{url.host} is not in media.allowed_domains")
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = url.join(URL(response.headers["Location"]))
                continue
            if response.status != 200:
                passing = response.status >= 500 or response.status in (408, 429)
                cause = f"cannot be fetched: {url.host} answered with status {response.status}"
                raise (PassingError if passing else BadRequestError)(cause)
            allowance.check(response.content_length or 0)
            data = bytearray()
            async for chunk in response.content.iter_any():
                allowance.spend(len(chunk), len(data))
                allowance.on_download()
                data += chunk
            return bytes(data)
    raise ValueError(f"more than {_MAX_REDIRECTS} redirects")


def is_public(host: str) -> bool:
    address = ip_address(host)
    if isinstance(address, IPv6Address):  # three of its ranges lead to IPv4 addresses
        translated = IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _public_socket(target: AddrInfoType) -> socket.socket:
    """Checks the very address that is dialled, so no DNS answer or redirect gets around it."""
    family, kind, protocol, _, (host, *_) = target
    if not is_public(host):
        raise ValueError(f"{host} is not a public address, and media.allow_private_hosts is off")
    return socket.socket(family, kind, protocol)
