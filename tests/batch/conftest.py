"""Whole jobs whose model echoes its input, for what a job decides without one."""

import asyncio
from types import SimpleNamespace

import pytest

from raypool import BadRequestError, Config
from raypool.batch import job
from raypool.batch.running_pool import PoolFacts, RunningPool
from raypool.chat_results import Answer
from raypool.data import Width
from raypool.results import Trace
from raypool.storage import files
from tests.support.jobs import rows_left, run_command


class Killed(BaseException):
    pass


class Echo:
    """Answers with the request's files and text. It fails on `bad`, and cuts `long` short."""

    def __init__(self):
        self.asked = []
        self.starts = 0
        self.after_row = lambda: None
        self.order = iter
        self.look = bytes.decode
        self.fingerprint, self.weights = "3-f", (None, {})

    def _said(self, part):
        kind = part["type"].removesuffix("_url")
        return f"{kind} {self.look(part[part['type']]['url'])}".removeprefix("image ")

    async def chat_async(self, messages, max_tokens=1, **params):
        content = messages[0]["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        text = " ".join(p.get("text") or self._said(p) for p in parts)
        self.asked.append(text)
        if "bad" in text or max_tokens > 1000:
            raise BadRequestError(text)
        finish_reason = "length" if "long" in text and max_tokens < 100 else "stop"
        return Answer.construct(
            trace=Trace(),
            usage={"prompt_tokens": 1, "completion_tokens": max_tokens},
            choices=[{"message": {"content": text}, "finish_reason": finish_reason}],
        )

    def open_pool(self, pool, address, settings, output, plan, stack):
        self.starts += 1
        return EchoPool(self, settings, output, plan)

    def run_rows(self, plan, work, client, width):
        for ticket, row in self.order(rows_left(plan, work.settings)):
            yield [(ticket, asyncio.run(work.do(self, row)))]
            self.after_row()

    def run(self, input, output, *flags, status=0, pool=("--attach", "default")):
        self.asked.clear()
        words = "batch", *pool, "--input", input, "--output", output, *flags
        return run_command(*words, status=status)


class EchoPool(RunningPool):
    def _weights_now(self):
        return self.client.weights

    def _ask(self):
        resolved = SimpleNamespace(config=Config(model="m"), fingerprint=self.client.fingerprint)
        return PoolFacts(resolved, Width(1, 1), self.client.weights)


@pytest.fixture(scope="module")
def echo_pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "RETRY_WAITS_S", (0, 0))

        def new():
            patch.setattr(job, "run_rows", (echo := Echo()).run_rows)
            patch.setattr(job, "open_pool", echo.open_pool)
            return echo

        yield new


@pytest.fixture
def echo(echo_pool):
    return echo_pool()
