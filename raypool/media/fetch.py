"""Downloads an image, from only the hosts that `media` allows."""

import asyncio
import socket
from ipaddress import IPv6Address, ip_address

import aiohttp
from aiohttp import AddrInfoType
from yarl import URL

from raypool.config import MediaConfig
from raypool.errors import BadRequestError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


def too_large(config: MediaConfig) -> BadRequestError:
    limit = config.max_image_size.human_readable()
    return BadRequestError(f"larger than media.max_image_size ({limit})")


async def fetch(url: str, config: MediaConfig) -> bytes:
    factory = None if config.allow_private_hosts else _public_socket
    try:
        async with (
            asyncio.timeout(config.fetch_timeout_s),
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=factory)
            ) as session,
        ):
            return await _follow(session, URL(url), config)
    except TimeoutError:
        raise BadRequestError(
            f"not fetched within media.fetch_timeout_s ({config.fetch_timeout_s:g})"
        ) from None
    except (aiohttp.ClientError, ValueError) as error:
        raise BadRequestError(f"cannot be fetched: {error}") from None


async def _follow(session: aiohttp.ClientSession, url: URL, config: MediaConfig) -> bytes:
    domains = {domain.lower() for domain in config.allowed_domains}
    for _ in range(_MAX_REDIRECTS + 1):
        if domains and url.host not in domains:
            raise ValueError(f"{url.host} is not in media.allowed_domains")
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = url.join(URL(response.headers["Location"]))
                continue
            if response.status != 200:
                raise ValueError(f"{url.host} answered with status {response.status}")
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > config.max_image_size:
                    raise too_large(config)
            return bytes(data)
    raise ValueError(f"more than {_MAX_REDIRECTS} redirects")


def _public_socket(target: AddrInfoType) -> socket.socket:
    """Checks the very address that is dialled, so no DNS answer or redirect gets around it."""
    family, kind, protocol, _, (host, *_) = target
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if not address.is_global or address.is_multicast:
        raise ValueError(f"{host} is not a public address, and media.allow_private_hosts is off")
    return socket.socket(family, kind, protocol)
