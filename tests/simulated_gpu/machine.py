"""A machine with simulated GPUs, as a test sees it: an environment, and what has happened on it."""

import hashlib
import os
import re
import subprocess
import sysconfig
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock

ROOT = Path(__file__).parents[2]
FOLDER_VARIABLE = "SIMULATED_GPU_FOLDER"
CONTEXT_MIB = 100
"""What the driver charges a process for using a GPU at all."""

VLLMS_OWN_RACE = re.compile(r"wait for a read by a copy in vllm\.\S+, during vLLM's warm-up$")
"""Its warm-up frees sampled tokens that are still being copied to the host. Nobody reads them.

tests/gpu/test_serve.py checks that stock vLLM still does so.
"""


@dataclass
class Machine:
    """Every process that is started with `env` shares its GPUs."""

    folder: Path
    gpus: int = 1
    memory_mib: int = 2500
    is_exclusive: bool = False
    """Whether each GPU takes one process only, as in the compute mode EXCLUSIVE_PROCESS."""
    has_mps: bool = False
    """Whether the driver says that MPS runs, and so lets processes share even such a GPU."""
    max_computed_bytes: int = 0
    """If set, work on any larger tensor only allocates. Memory is then right, and answers not."""
    runs_stock: bool = False
    """If so, only a kernel that did not run is a finding. Stock's races are not raypool's."""

    def __post_init__(self):
        (self.folder / "memory").mkdir(parents=True, exist_ok=True)
        self._findings_taken = len(self._lines("findings"))

    @property
    def env(self):
        driver = _built_driver()
        settings = {
            "COUNT": self.gpus,
            "MEMORY_MIB": self.memory_mib,
            "IS_EXCLUSIVE": self.is_exclusive,
            "HAS_MPS": self.has_mps,
            "MAX_COMPUTED_BYTES": self.max_computed_bytes,
        }
        return {
            **{name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"},
            **{f"SIMULATED_GPU_{name}": str(int(value)) for name, value in settings.items()},
            FOLDER_VARIABLE: str(self.folder),
            "LD_PRELOAD": str(driver / "libcuda.so.1"),
            "LD_LIBRARY_PATH": str(driver),
            "PYTHONPATH": f"{ROOT}:{ROOT / 'tests' / 'support' / 'site'}",  # for sitecustomize
            "TRITON_LIBCUDA_PATH": str(driver),
            "TRITON_INTERPRET": "1",
            # Inductor, FlashInfer and DeepGEMM compile kernels for a real GPU.
            "TORCH_COMPILE_DISABLE": "1",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "VLLM_USE_DEEP_GEMM": "0",
            "VLLM_CACHE_ROOT": str(driver / "vllm"),
        }

    def take_findings(self):
        """Those since the last call, except for vLLM's own race."""
        new = self._lines("findings")[self._findings_taken :]
        self._findings_taken += len(new)
        if self.runs_stock:  # whose other ranks drop each step's tokens as its warm-up does
            return [line for line in new if " race: " not in line]
        return [line for line in new if not VLLMS_OWN_RACE.search(line)]

    def all_findings(self):
        return self._lines("findings")

    @contextmanager
    def checked(self):
        """Fails on any finding up to the end of the block. It may explain the block's own error."""
        try:
            yield self
        finally:
            findings = self.take_findings()
            assert not findings, "on the simulated GPU:\n" + "\n".join(findings)

    def events(self, pid, kind):
        """A process's allocations that were `pinned` or `registered`, or the graphs `replayed`.

        Each is a size in bytes, or a graph's number.
        """
        lines = (line.split() for line in self._lines("events"))
        return [int(value) for *subject, value in lines if subject == [str(pid), kind]]

    def used_mib(self, pid):
        """The device memory of a process and its children, with their contexts."""
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        files = (file for each in family for file in self.folder.glob(f"memory/*-{each.pid}"))
        return sum(int(file.read_text()) for file in files) / 2**20

    def _lines(self, log):
        file = self.folder / log
        return file.read_text().splitlines() if file.exists() else []


def _built_driver():
    """The folder with the library, under each name by which it is loaded. It is compiled once."""
    files = sorted((Path(__file__).parent / "driver").iterdir())
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    folder = ROOT / "build" / "simulated-gpu" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so").exists():
            headers = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "include"
            command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
            command += ["-Wall", "-isystem", headers, "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
            sources = [file for file in files if file.suffix == ".cpp"]
            subprocess.run([*command, *sources, "-o", folder / "libcuda.so.1"], check=True)
            for name in ("libnvidia-ml.so.1", "libcuda.so"):
                (folder / name).symlink_to("libcuda.so.1")
    return folder
