"""A Ray cluster as `ray start` makes one, with token auth, and every node on this machine."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile

import httpx
import psutil

from tests.support.servers import BIN, alive, free_port, wait_until

# The one switch that keeps Ray on loopback also makes its command refuse a second node.
RAY = """
import types
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self._nodes = folder, []
        self._temporary = tempfile.mkdtemp()  # a socket's path must be short
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self.env["PATH"] = f"{BIN}:{os.environ['PATH']}"

    def add_head(self, *flags):
        ports = {"port": self.address, "dashboard-port": self.dashboard}
        flags += tuple(f"--{name}={at.rpartition(':')[2]}" for name, at in ports.items())
        return self._start("--head", f"--ray-client-server-port={free_port()}", *flags)

    def add_worker(self, *flags, own_folder=False):
        """Without `own_folder`, it unpacks a job's working directory over the head's copy."""
        temporary = f"{self._temporary}/{len(self._nodes)}" if own_folder else None
        return self._start(f"--address={self.address}", *flags, temporary=temporary)

    def _start(self, *flags, temporary=None):
        log = self.folder / f"node-{len(self._nodes)}.log"
        command = [
            sys.executable,
            "-c",
            RAY,
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
            *flags,
        ]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--temp-dir={temporary or self._temporary}"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--disable-usage-stats"]
        command += [f"--object-store-memory={1 << 30}"]
        with log.open("wb") as file:
            env = self.env | {"PYTHONUNBUFFERED": "1"}
            self._nodes.append(node := subprocess.Popen(command, stdout=file, stderr=file, env=env))
        wait_until(lambda: node.poll() is not None or "runtime started" in log.read_text(), 120)
        assert node.poll() is None, log.read_text()
        return node

    def kill(self, node):
        """As if its machine had lost power."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [root := psutil.Process(node.pid), *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()

    def processes(self, node):
        return alive(psutil.Process(node.pid).children(recursive=True))

    def run(self, program, *words):
        options = {"env": self.env, "cwd": self.folder, "capture_output": True, "text": True}
        result = subprocess.run([BIN / program, *map(str, words)], check=False, **options)
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    def application(self, name):
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        status = httpx.get(f"{self.dashboard}/api/serve/applications/", headers=headers, timeout=60)
        return status.json()["applications"][name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self._nodes):
            self.kill(node)
        shutil.rmtree(self._temporary, ignore_errors=True)
