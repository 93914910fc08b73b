"""The benchmarks' HTTP client, which streams requests and records when each token arrives."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from itertools import cycle, pairwise
from typing import Any, Literal, TypeAlias
from zlib import crc32

import aiohttp
from pydantic_core import to_json

from raypool.errors import RaypoolError

_JSON = "application/json"
Task: TypeAlias = Literal["generate", "embed", "classify"]
Runs: TypeAlias = AsyncGenerator[dict[str, float], None]
"""A running workload. It yields an empty dict once it is set up, and then each run's figures.

If a figure's name ends in `_s` or `_mb`, less is better.
"""


def session() -> aiohttp.ClientSession:
    """An HTTP session with no limit on time or connections.

    Its read buffer is large enough for all of a prompt's token ids on one line.
    """
    patient = aiohttp.ClientTimeout(total=None)
    # Stock closes a connection after 5 idle seconds, and would fail a request sent just then.
    many = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    return aiohttp.ClientSession(timeout=patient, connector=many, read_bufsize=1 << 22)


def as_payload(body: dict[str, Any]) -> aiohttp.Payload:
    return aiohttp.BytesPayload(to_json(body), content_type=_JSON)


def user(text: str, *images: str) -> dict[str, Any]:
    """Build a user message from text and media. A `data:video/` URI is sent as a video."""
    kinds = ("video_url" if url.startswith("data:video/") else "image_url" for url in images)
    parts = [{"type": kind, kind: {"url": url}} for kind, url in zip(kinds, images, strict=True)]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts]}


@dataclass
class Timing:
    """When one streamed request was sent, and when its tokens arrived."""

    sent_s: float = field(default_factory=time.perf_counter)
    tokens_s: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    is_done: bool = False

    @property
    def first_token_s(self) -> float:
        return self.tokens_s[0] - self.sent_s

    @property
    def worst_gap_s(self) -> float:
        """The longest wait between tokens. In an unfinished stream, the current wait counts too."""
        times = self.tokens_s if self.is_done else [*self.tokens_s, time.perf_counter()]
        return max(b - a for a, b in pairwise(times))


class Client:
    """Sends requests to one system under test. If it has several URLs, they take turns."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        urls: Sequence[str],
        system: str = "",
        screenshots_per_s: float | None = None,
    ) -> None:
        """`screenshots_per_s` is the most new screenshots that the system's GPUs take, if known."""
        self.screenshots_per_s = screenshots_per_s
        self._http, self._all, self._urls, self.system = http, urls, cycle(urls), system
        self.done = Counter[str]()
        """The number of requests sent and of tokens received, under "request" and "token"."""
        self.answers: dict[str, list[int]] = {}
        """Each answer's token ids by its question, for comparing one server with another."""

    async def ask(
        self, question: str, *images: str, tokens: int = 1, timing: Timing | None = None
    ) -> Timing:
        """Stream the answer to a question about some media.

        The question comes before the media, so that the prefix cache cannot cover the media.
        """
        return await self.send(question, [user(question, *images)], tokens, timing)

    async def send(
        self, question: str, messages: list[Any], tokens: int = 1, timing: Timing | None = None
    ) -> Timing:
        """Stream a chat request. `question` is only the answer's key in `answers`."""
        self.done["request"] += 1
        body = {"messages": messages, "stream": True, "return_token_ids": True}
        body |= {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        timing = timing or Timing()
        url = f"{next(self._urls)}/v1/chat/completions"
        async with self._http.post(url, data=as_payload(body)) as reply:
            if reply.status != 200:
                raise RaypoolError(f"a request failed with {reply.status}: {await reply.text()}")
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise RaypoolError(f"a stream failed: {event['error']}")
                    if ids := event["choices"][0].get("token_ids"):
                        timing.tokens_s.append(time.perf_counter())
                        timing.token_ids += ids
        self.answers[question], timing.is_done = timing.token_ids, True
        self.done["token"] += len(timing.token_ids)
        return timing

    async def sample(self, question: str, messages: list[Any], n: int, tokens: int) -> None:
        """Sample `n` answers to one prompt, with a seed that comes from `question`."""
        body = {"messages": messages, "n": n, "seed": crc32(question.encode()), "temperature": 1}
        body |= {"max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        answer = await self._post(f"{next(self._urls)}/v1/chat/completions", as_payload(body))
        self.done.update(request=1, token=n * tokens)
        for choice in json.loads(answer)["choices"]:
            self.answers[f"{question} {choice['index']}"] = choice["token_ids"]

    async def read(self, page: str, tokens: int) -> None:
        """Ask for a page's text, and wait for all of it, as a job does."""
        body = {"messages": [user("Read this page.", page)], "temperature": 0}
        await self._request("v1/chat/completions", **body, max_tokens=tokens, ignore_eos=True)
        self.done["token"] += tokens

    async def embed(self, page: str, **fields: Any) -> None:
        body = {"messages": [user("", page)], "encoding_format": "base64"}
        await self._request("v1/embeddings", **body, **fields)

    async def rerank(self, query: str, pages: Sequence[str]) -> None:
        documents = [{"content": user("", page)["content"][1:]} for page in pages]
        await self._request("rerank", query=query, documents=documents, return_documents=False)

    async def warm_up(self, task: Task, text: str, *images: str) -> None:
        if task == "generate":
            await self.ask(text, *images, tokens=2)
        else:
            await (self.rerank(text, images) if task == "classify" else self.embed(images[0]))

    async def _request(self, route: str, **body: Any) -> None:
        await self._post(f"{next(self._urls)}/{route}", as_payload(body))
        self.done["request"] += 1

    async def tell_all(self, route: str, **body: Any) -> None:
        """Post the same body to one route of every server."""
        await asyncio.gather(*(self._post(f"{url}/{route}", as_payload(body)) for url in self._all))

    async def _post(self, url: str, body: aiohttp.Payload | BytesIO) -> bytes:
        async with self._http.post(url, data=body, headers={"Content-Type": _JSON}) as reply:
            if reply.status != 200:
                raise RaypoolError(f"a request failed with {reply.status}: {await reply.text()}")
            return await reply.read()

    async def tokenize(self, body: bytes) -> None:
        await self._post(f"{next(self._urls)}/tokenize", BytesIO(body))
        self.done["request"] += 1

    async def per_second(
        self, requests: Sequence[Sequence[str]], tokens: int, clients: int
    ) -> float:
        """Send the requests from `clients` concurrent clients, and return the requests per second.

        Each request is a question followed by its media.
        """
        asking = [partial(self.ask, *request, tokens=tokens) for request in requests]
        return await in_turns(asking, clients)


async def in_turns(requests: Sequence[Callable[[], Awaitable[object]]], clients: int) -> float:
    """Have this many clients each take the next request, and return the requests per second."""
    waiting, began = iter(requests), time.perf_counter()

    async def client() -> None:
        for request in waiting:
            await request()

    await asyncio.gather(*(client() for _ in range(clients)))
    return len(requests) / (time.perf_counter() - began)
