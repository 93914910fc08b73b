"""Whole jobs whose model echoes its input, for what a job decides without one."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from raypool import BadRequestError, Config
from raypool.batch import job
from raypool.batch.worker import Worker
from raypool.cli import app
from raypool.storage import files


class Killed(BaseException):
    pass


class Echo:
    """Answers with the request's files and text, and fails on the word `bad`."""

    def __init__(self):
        self.asked = []
        self.after_part = lambda: None
        self.order = list
        self.look = bytes.decode

    def _said(self, part):
        kind = part["type"].removesuffix("_url")
        return f"{kind} {self.look(part[part['type']]['url'])}".removeprefix("image ")

    async def chat_async(self, messages, **params):
        content = messages[0]["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        text = " ".join(p.get("text") or self._said(p) for p in parts)
        self.asked.append(text)
        if "bad" in text:
            raise BadRequestError(text)
        message = SimpleNamespace(content=text, tool_calls=None)
        return SimpleNamespace(
            trace=SimpleNamespace(sources=[]),
            usage=SimpleNamespace(prompt_tokens=1, completion_tokens=1),
            choices=[
                SimpleNamespace(message=message, finish_reason=("stop", "length")["long" in text])
            ],
        )

    def run_parts(self, plan, work, width):
        parts = (part for source in plan.sources for part in source.parts(work.settings))
        for part in parts if self.order is list else self.order([*parts]):
            yield Worker(work, self).run(part)
            self.after_part()

    def run(self, input, output, *flags, status=0):
        self.asked.clear()
        words = ["batch", "--attach", "default", "--input", input, "--output", output, *flags]
        result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
        assert status is None or result.exit_code == status, result.output
        return result.output


@pytest.fixture(scope="module")
def echo_pool():
    resolved = SimpleNamespace(config=Config(model="m"), fingerprint="3-f")
    running = job.RunningPool(resolved, {"engines": [{"gpus": []}]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "_open_pool", lambda *_: running)
        patch.setattr("raypool.batch.worker.collect_garbage_less", lambda: None)
        patch.setattr(files, "RETRY_WAITS_S", (0, 0))

        def new():
            patch.setattr(job, "run_parts", (echo := Echo()).run_parts)
            return echo

        yield new


@pytest.fixture
def echo(echo_pool):
    return echo_pool()
