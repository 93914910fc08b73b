"""Real servers in processes of their own: stock `vllm serve`, and `raypool serve`."""

import contextlib
import fcntl
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path

import httpx
import psutil
import yaml

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# That of the folders in tests/released, which fit no other.
SMOLVLM_REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}
TILED = {"size": {"longest_edge": 1024}}
KEY = "a-secret"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
ROOT = Path(__file__).parents[2]
SITE = Path(__file__).parent / "site"
BIN = Path(sys.executable).parent
_PORTS = cycle(random.SystemRandom().sample(range(20_000, 32_000, 2), 6000))


def wait_until(condition, timeout_s=600, what="the condition"):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return value


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


@contextlib.contextmanager
def one_of_the_largest(tmp_path_factory):
    """Waits while another of pytest's workers has such servers, as two sets do not fit in 24 GB."""
    with (tmp_path_factory.getbasetemp().parent / "largest.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def free_port():
    """It stays free while a server starts, as neither Ray nor Linux chooses among these."""
    while True:
        port = next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def file_server(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


class Server:
    def __init__(self, command, folder, env=None):
        self.port = port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=600, headers=AUTHORIZED)
        self._log = folder / f"{port}.log"
        self._answers = {}
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self._options = {"cwd": folder, "env": env, "start_new_session": True}
        self._start()

    def _start(self):
        self._started = self._stopped = False
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)

    def terminate(self):
        self._stopped = True
        self.process.terminate()

    def revive(self):
        """Start it again if a test has stopped it, though not if it has died."""
        if self._stopped:
            self.process.wait(90)
            self._start()
        self.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def ready(self):
        assert self.process.poll() is None, self.log[-6000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def wait(self):
        self._started = self._started or wait_until(self.ready, what="the server")

    def post(self, messages, **params):
        self.wait()
        return self.http.post("/v1/chat/completions", json={"messages": messages, **params})

    def chat(self, messages, **params):
        return self.call("/v1/chat/completions", messages=messages, **params)

    def call(self, path, **body):
        self.wait()
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def unanswered(self, path, **body):
        """A connection with this request on it. Closing it is a client that leaves."""
        client, content = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: pool\r\nContent-Length: {len(content)}\r\n"
        client.sendall(f"{head}Content-Type: application/json\r\n\r\n{content}".encode())
        return client

    def remembered(self, messages, **params):
        """`chat`, but asked only once per session."""
        key = json.dumps([messages, params], sort_keys=True)
        if key not in self._answers:
            self._answers[key] = self.chat(messages, **params)
        return self._answers[key]

    def stats(self):
        return self.http.get("/v1/pool").json()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ray_address(self):
        """That of a pool's own Ray. `auto` might find that of another test."""
        words = (word for process in alive(self.descendants()) for word in process.cmdline())
        return next(word.partition("=")[2] for word in words if word.startswith("--gcs-address="))

    def interrupt(self):
        """As a terminal does on Ctrl-C. Returns the exit status."""
        self._stopped = True
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.http.close()
        if self.process.poll() is None:
            processes = [psutil.Process(self.process.pid), *self.descendants()]
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.interrupt()
            for process in alive(processes):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def stock_vllm(model, folder, processor=None, flags=(), env=None):
    """vLLM as it comes. All that it takes from raypool is the CPU kernels.

    It starts in the background, beside whatever the test starts next, and a request waits for it.
    """
    command = [BIN / "vllm", "serve", model, "--dtype=float32", "--enforce-eager"]
    command += ["--max-model-len=2048", f"--kv-cache-memory-bytes={1 << 28}"]
    command += ["--trust-request-mm-kwargs", f"--mm-processor-kwargs={json.dumps(processor or {})}"]
    env = os.environ | {"OMP_NUM_THREADS": str(os.cpu_count())} | (env or {})
    return Server([*command, *flags], folder, env)


@contextlib.contextmanager
def raypool_serve(config, folder, bin_folder=BIN, env=None, flags=()):
    (folder / "pool.yaml").write_text(yaml.safe_dump(config))
    with Server([bin_folder / "raypool", "serve", "pool.yaml", *flags], folder, env) as server:
        server.wait()
        yield server


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:  # another file system
        Path(target).symlink_to(source)


@contextlib.contextmanager
def installed_raypool(requirement, config, folder):
    """`raypool serve`, from a new environment and a folder that know nothing of the checkout."""
    venv = folder / "venv"
    install = [BIN / "uv", "pip", "install", "-q", "--python", venv, "-c", ROOT / "constraints.txt"]
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, venv], check=True)
    try:
        # Links to this environment's packages spare minutes of compiling their bytecode again.
        # --exact then replaces the editable raypool, and removes all that it does not require.
        packages = Path(sysconfig.get_path("purelib"))
        seeded = venv / packages.relative_to(sys.prefix)
        shutil.copytree(packages, seeded, copy_function=_link, dirs_exist_ok=True)
        subprocess.run([*install, "--exact", requirement], check=True, cwd=folder)
        assert (seeded / "raypool" / "pool.py").exists() and not (seeded / "pytest").exists()
        env = os.environ | {"PYTHONPATH": str(SITE)}
        with raypool_serve(config, folder, venv / "bin", env) as server:
            yield server
    finally:
        shutil.rmtree(venv)
