"""`raypool serve` on loopback, for the length of a benchmark."""

import base64
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

CHAT = "/v1/chat/completions"


@contextmanager
def served(config_in: Callable[[Path], dict[str, Any]], *flags: str) -> Iterator[str]:
    """Yields the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "pool.yaml")).write_text(yaml.safe_dump(config_in(Path(folder))))
        command = [
            Path(sys.executable).with_name("raypool"),
            "serve",
            file,
            f"--port={port}",
            *flags,
        ]
        with Path(folder, "log").open("w") as log:
            server = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _is_up(url):
                assert server.poll() is None, Path(folder, "log").read_text()
                time.sleep(1)
            yield url
        finally:
            server.terminate()
            server.wait()


def _is_up(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").status_code == 200
    return False


def question(file: bytes) -> dict[str, Any]:
    url = f"data:;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
