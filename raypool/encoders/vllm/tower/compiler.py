"""Compiles a tower in another process, at the lowest priority, into a cache on disk.

In a thread, tracing would hold the GIL and patch `torch.nn.Module` under the serving tower.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from vllm.utils.system_utils import kill_process_tree

from raypool.config import Config
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.samples import cheapest_samples
from raypool.encoders.vllm.tower.compiled import CompiledGraphs
from raypool.encoders.vllm.tower.model import Tower
from raypool.errors import GraphError, describe
from raypool.protocol.keys import fingerprint
from raypool.runtime.processes import die_with_parent
from raypool.storage.cache import cache_root
from raypool.vllm_compat.args import model_config
from raypool.vllm_compat.identity import weights_fingerprint

_FORMAT = 2


class Compiler:
    """Finds a tower's compiled program in the cache on disk, or else compiles it."""

    def __init__(self, config: Config) -> None:
        # The program holds the weights, and instructions that another CPU may lack.
        instructions = [name for name, has in torch.cpu.get_capabilities().items() if has is True]
        self._weights = weights_fingerprint(config)
        name = fingerprint(
            {
                "weights": self._weights,
                "cpu": sorted(instructions),
                "versions": [_FORMAT, torch.__version__],
            }
        )
        self.folder = cache_root() / "towers" / name[:32]
        self.cancelled = False
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None

    def ensure(self) -> Path:
        """Block until the folder holds the program. Encoders on one machine compile it once."""
        if not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder.with_suffix(".lock")):
                if not self.folder.exists():
                    self._compile()
        return self.folder

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def pause(self, is_paused: bool) -> None:
        """Stop or resume the compiler. Even at the lowest priority it would slow a busy pool."""
        if self._process is not None and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGSTOP if is_paused else signal.SIGCONT)

    def cancel(self) -> None:
        self.cancelled = True
        if self._process is not None and self._process.poll() is None:
            kill_process_tree(self._process.pid)

    def _compile(self) -> None:
        if self.cancelled:  # perhaps while this encoder waited for another encoder's lock
            raise GraphError("compiling was cancelled")
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            raise GraphError(f"compiling it needs {compiler}, which is not installed")
        work, log = self.folder.with_suffix(".work"), self.folder.with_suffix(".log")
        shutil.rmtree(work, ignore_errors=True)  # what a killed run left
        (work / "program").mkdir(parents=True)
        try:
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    ["nice", "-n", "19", sys.executable, "-m", __name__, work / "program"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(work / "inductor")},
                    # The kernel ends a stopped group of its own if the encoder dies.
                    process_group=0,
                )
                said, _ = self._process.communicate(pickle.dumps(self._config))
            if status := self._process.returncode:
                cause = (said.decode(errors="replace").splitlines() or [""])[-1]
                raise GraphError(f"compiling failed with status {status}: {cause} (see {log})")
            if weights_fingerprint(self._config) != self._weights:
                raise GraphError("the model's files were overwritten while it was compiled")
            (work / "program").rename(self.folder)
            log.unlink()
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _compile_and_check(config: Config, folder: Path) -> None:
    tower = Tower(config)
    graphs = CompiledGraphs(tower, None)
    (pair,) = tower.batches(cheapest_samples(MediaProcessor(model_config(config))))
    graphs.compile(pair, folder)
    graphs.load(folder)
    graphs.verify(pair, tower.forward(pair))


if __name__ == "__main__":
    die_with_parent()
    try:
        _compile_and_check(pickle.load(sys.stdin.buffer), Path(sys.argv[1]))
    except Exception as error:
        print(describe(error).splitlines()[0][:300], flush=True)
        raise
