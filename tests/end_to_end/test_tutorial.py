"""docs/tutorial.md, run as a reader would run it."""

import re
import subprocess
import sys

import pytest

from tests.support.servers import BIN, ROOT, Server

pytestmark = [pytest.mark.slow, pytest.mark.extended]

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", TUTORIAL)


def test_the_tutorial_prints_what_it_says(tmp_path):
    (arguments,) = re.findall(r"raypool serve (\S+) (\S+)", blocks("sh")[0])
    with Server([BIN / "raypool", "serve", ROOT / arguments[0], arguments[1]], tmp_path) as server:
        server.wait()

        def here(text):
            return text.replace("http://127.0.0.1:8000", server.url)

        def run(*command):
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        serving, *outputs = (here(block).strip() for block in blocks("text"))
        printed = run(sys.executable, "-c", here("".join(blocks("python")))).splitlines()
        assert [line for line in printed if line in outputs] == outputs and len(outputs) == 4
        assert serving in server.log
        status = run(BIN / "raypool", "status", "--url", server.url)
        (hit_rate,) = re.findall(r"hit rate is (\d+%)", TUTORIAL)
        assert status.splitlines()[0].endswith("healthy") and hit_rate in status
