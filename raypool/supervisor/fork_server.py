"""The fork server: a process that imports vLLM once, and then forks Ray's workers.

Each worker saves the time of the import, and shares the imported modules' memory. The server has
one thread, and never joins Ray or runs a model, so it is safe to fork. `runtime/fork_client.py`
asks it for a worker.
"""

import ctypes
import gc
import os
import pickle
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from raypool.runtime.fork_client import FORKED, STANDARD_FILES, is_same_user
from raypool.runtime.processes import forget_inherited_memory

_PRELOADED = (
    "raypool.vllm_compat.identity",
    "raypool.engine.vllm.llm",
    "raypool.frontend.vllm.layer",
    "raypool.frontend.vllm.routers",
    "raypool.encoders.vllm.processor.decoders",
    "raypool.encoders.vllm.tower.model",
)
_M_ARENA_MAX = -8
_OOM_SCORE = 1000


def main() -> None:
    listening, given = socket.socket(fileno=int(sys.argv[1])), dict(os.environ)
    gc.disable()
    from raypool.vllm_compat.gpus import has_lost_cuda

    for name in _PRELOADED:
        import_module(name)
    gc.collect()
    gc.freeze()  # or each worker's collections would write to every page, and so copy it
    gc.enable()
    set_by_imports = dict(os.environ.items() - given.items())

    with _fork_for_each_caller(listening) as client:
        if has_lost_cuda():
            return
        try:
            client.sendall(FORKED)
            _, files, _, _ = socket.recv_fds(client, 1, len(STANDARD_FILES))
            sys.argv, env, folder = pickle.load(client.makefile("rb"))
        except (ConnectionError, EOFError):  # the fork client gave up waiting
            return
        _take_over(files, env | set_by_imports, folder)
        runpy.run_path(sys.argv[0], run_name="__main__")


def _fork_for_each_caller(listening: socket.socket) -> socket.socket:
    """Fork once for each connection, and return that connection in the child.

    The server itself never returns. It exits when its stdin closes, which happens when the process
    that started it ends.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the children
    while sys.stdin not in select.select([listening, sys.stdin], [], [])[0]:
        caller, _ = listening.accept()
        if is_same_user(caller) and os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listening.close()
            return caller
        caller.close()
    os._exit(0)


def _take_over(files: list[int], env: dict[str, str], folder: str) -> None:
    """Become the process that Ray meant to start."""
    import numpy as np
    import torch

    os.setpgid(0, 0)  # Ray ends a worker's children by its group
    for file, standard in zip(files, STANDARD_FILES, strict=True):
        os.dup2(file, standard)
        os.close(file)
    with suppress(OSError):  # as Ray does, so that the kernel ends the largest worker first
        Path("/proc/self/oom_score_adj").write_text(str(_OOM_SCORE))
    forget_inherited_memory()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    np.random.seed()
    torch.default_generator.seed()
    # torch and glibc have already read the next two variables, so apply them by hand.
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))
    if arenas := env.get("MALLOC_ARENA_MAX"):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, int(arenas))


if __name__ == "__main__":
    main()
