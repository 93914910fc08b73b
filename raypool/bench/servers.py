"""Starts stock vLLM and raypool from one config, on loopback, for a benchmark to compare."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

import httpx
import psutil
import torch
import yaml

from raypool.config import Config
from raypool.errors import StartupError
from raypool.vllm_compat.args import stock_flags
from raypool.vllm_compat.names import Flag, Variable

_BIN = Path(sys.executable).parent
_START_TIMEOUT_S = 3600
_BYTES_PER_SIMULATED_GPU = 8 << 30  # in all the servers together
WAKE_S = 2  # the time that a server needs to catch up with its timers after being suspended


@dataclass(frozen=True)
class Server:
    """One running system under test: a pool, or one or more stock vLLM servers."""

    urls: list[str]
    processes: list[psutil.Process]
    is_pool: bool = False
    ready_at_s: float = field(default_factory=time.monotonic)

    def family(self) -> list[psutil.Process]:
        """The server's processes and all of their descendants."""
        return [each for root in self.processes for each in (root, *root.children(recursive=True))]


@contextlib.contextmanager
def suspended(servers: Iterable[Server]) -> Iterator[None]:
    """Suspend these servers during the block.

    Even an idle pool uses some CPU time, which would slow the server that is being measured.
    """
    with contextlib.ExitStack() as stack:
        for process in [each for server in servers for each in server.family()]:
            stack.callback(_signal, process, signal.SIGCONT)
            _signal(process, signal.SIGSTOP)
        yield


def compared(
    config: Config,
    logs: Path,
    tuned: Mapping[str, Sequence[str]] | None = None,
    simulated_gpus: int | None = None,
) -> Generator[dict[str, Server], None, None]:
    """Start the servers to compare, and yield them in groups that run at the same time.

    All the servers form one group, so that they can take turns. If they do not fit in memory
    together, each is a group of its own. `tuned` has the flags of further stock servers, by name.
    Stock gets a replica for each of the `simulated_gpus`.
    """
    theirs = config.with_options({Flag.DATA_PARALLEL_SIZE: simulated_gpus})
    each = {
        "stock": stock(theirs, (), logs / "stock"),
        "raypool": raypool(config, logs / "raypool"),
    }
    for name, flags in (tuned or {}).items():
        each[f"stock, {name}"] = stock(theirs, flags, logs / slug(name))
    share = float(config.engine.args.get(Flag.GPU_MEMORY_UTILIZATION) or 1)
    fit_together = not torch.cuda.device_count() or share * len(each) <= 1
    if simulated_gpus:
        fit_together = simulated_gpus * _BYTES_PER_SIMULATED_GPU < psutil.virtual_memory().total
    for names in [[*each]] if fit_together else [[name] for name in each]:
        with contextlib.ExitStack() as stack:
            yield {name: stack.enter_context(each[name]) for name in names}


def slug(title: str) -> str:
    """The name of a folder for this title."""
    return title.replace(" ", "-")


def without_tls(config: Config) -> Config:
    """The config without its TLS options, because the benchmark uses plain HTTP on loopback."""
    plain = {k: v for k, v in config.engine.args.items() if not k.startswith("ssl_")}
    return config.model_copy(update={"engine": config.engine.model_copy(update={"args": plain})})


def _switches(config: Config) -> dict[str, str]:
    """The environment variable that turns on the routes for trainers, if the config needs them."""
    return {Variable.DEV_MODE: "1"} if config.engine.args.get(Flag.WEIGHT_TRANSFER_CONFIG) else {}


def _signal(process: psutil.Process, number: signal.Signals) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


@contextlib.contextmanager
def stock(config: Config, flags: Sequence[str], logs: Path) -> Iterator[Server]:
    """Start one stock server for each of the config's engines.

    If raypool's encoders would have GPUs of their own, those GPUs get further stock servers.
    """
    logs.mkdir(parents=True, exist_ok=True)
    replicas, span = config.engine.replicas or 1, config.engine.gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [*map(str, range(torch.cuda.device_count()))]
    replicas += ceil((config.encoder.gpus or 0) * (config.encoder.replicas or 1)) // span
    if gpus and replicas * span > len(gpus):
        raise StartupError(f"it needs {replicas * span} GPUs, and this machine has {len(gpus)}")
    command = [str(_BIN / "vllm"), "serve", config.model, *stock_flags(config), *flags]
    command += [f"--allowed-local-media-path={path}" for path in config.media.allowed_paths[:1]]
    with contextlib.ExitStack() as stack:
        started = []
        for index in range(replicas):
            own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * span : (index + 1) * span])}
            if not gpus:
                own = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // replicas))}
            own |= _switches(config)
            own[Variable.MAX_DECODE_BYTES] = "0"  # or stock would refuse a long clip
            log = logs / f"{index}.log"
            started.append((*stack.enter_context(_server(command, own, log)), log))
        urls = [_when_ready(*server) for server in started]
        yield Server(urls, [psutil.Process(process.pid) for process, *_ in started])


@contextlib.contextmanager
def raypool(config: Config, logs: Path, *flags: str, **variables: str) -> Iterator[Server]:
    logs.mkdir(parents=True, exist_ok=True)
    settings = config.with_options({Flag.DATA_PARALLEL_SIZE: config.engine.replicas or 1})
    log = logs / "0.log"
    command = [*command_for("serve", settings, logs), *flags]
    with _server(command, _switches(config) | variables, log) as server:
        url = _when_ready(*server, log)
        started = Server([url], [psutil.Process(server[0].pid)], is_pool=True)
        while any(e.get("graphs") == "compiling" for e in _get(url, "v1/pool").json()["encoders"]):
            time.sleep(2)
        yield started


def command_for(name: str, config: Config, folder: Path) -> list[str]:
    """Write the config to the folder, and return the command line `raypool NAME CONFIG`."""
    settings = config.model_dump(mode="json", exclude={"server": {"api_keys"}})
    (file := folder / "pool.yaml").write_text(yaml.safe_dump(settings))
    return [str(_BIN / "raypool"), name, str(file)]


@contextlib.contextmanager
def _server(
    command: Sequence[str], variables: Mapping[str, str], log: Path
) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Every server runs on this machine, and needs no API key on loopback.
    unset = ("RAY_ADDRESS", "RAYPOOL_API_KEY", Variable.API_KEY)
    environment = {k: v for k, v in os.environ.items() if k not in unset} | dict(variables)
    with log.open("wb") as file:
        process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={port}"],
            env={Variable.HOST_IP: "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} | environment,
            stdout=file,
            stderr=file,
        )
    try:
        yield process, f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            for member in family:  # nothing may share the cores with the next server
                _signal(member, signal.SIGKILL)


def _when_ready(process: subprocess.Popen[bytes], url: str, log: Path) -> str:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if _get(url, "health").status_code == 200:
                return url
        time.sleep(0.5)
    raise StartupError(f"a server failed to start; see {log}")


def _get(url: str, route: str) -> httpx.Response:
    return httpx.get(f"{url}/{route}", timeout=60, trust_env=False)
