"""How every simulated kernel runs: on the host's view of device memory, at once or in a graph."""

import ctypes
import functools
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

CPU = torch.device("cpu")
_MAX_COMPUTED_BYTES = int(os.environ["SIMULATED_GPU_MAX_COMPUTED_BYTES"])
_NOT_CALLERS = (__package__, "torch.", "triton.")

driver = ctypes.CDLL("libcuda.so.1")
driver.simulator_capture_of.restype = ctypes.c_long
driver.simulator_is_known_to_cuda.restype = ctypes.c_bool
_recordings = defaultdict(list)
"""For each capture that is under way, its kernels."""


@dataclass
class Kernel:
    """Like a real one, it holds addresses and keeps no tensor alive."""

    name: str
    reads: list[tuple[int, int]]
    """Each range of device memory is an address and a size."""
    writes: list[tuple[int, int]]
    compute: Callable[[], object]

    @classmethod
    def of(cls, name, reads, writes, compute):
        return cls(f"{name} in {caller()}", ranges_of(reads), ranges_of(writes), compute)

    def launch(self):
        """As in CUDA, a stream that is capturing records the kernel, and does not run it."""
        if capture := current_capture():
            _recordings[capture].append(self)
        else:
            self.compute()
            self.check_order()

    def check_order(self):
        words = [word for each in self.reads for word in (*each, False)]
        words += [word for each in self.writes for word in (*each, True)]
        ranges = (ctypes.c_size_t * len(words))(*words)
        driver.simulator_note_kernel(current_stream(), ranges, len(words) // 3, self.name.encode())
        # torch asks this after each launch, and so meets any error that was left uncleared.
        torch.cuda.check_error(driver.cudaGetLastError())


def record_and_replay_graphs():
    graph_class = torch.cuda.CUDAGraph
    torchs_capture_end, torchs_replay = graph_class.capture_end, graph_class.replay

    def capture_end(graph):
        graph.kernels = _recordings.pop(current_capture(), [])
        torchs_capture_end(graph)

    @below_torch
    def replay(graph):
        torchs_replay(graph)
        with torch.inference_mode():
            for kernel in graph.kernels:
                kernel.launch()

    graph_class.capture_end, graph_class.replay = capture_end, replay


def below_torch(function):
    """A real kernel is out of reach of autograd, and of the modes that intercept torch's calls."""

    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return function(*args, **kwargs)

    return wrapped


def current_stream():
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def current_capture():
    return driver.simulator_capture_of(current_stream())


def caller():
    """The innermost function outside of torch, Triton and the simulator."""
    frame = sys._getframe()
    while frame.f_back and _module_of(frame).startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{_module_of(frame)}.{frame.f_code.co_qualname}"


def is_in_vllms_warm_up():
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(_module_of(frame) == "vllm.v1.worker.gpu.warmup" for frame in frames)


def _module_of(frame):
    return frame.f_globals.get("__name__", "")


def report_missing(name):
    driver.simulator_report_finding(f"kernel did not run: {name} in {caller()}".encode())


# Tensors


def spanned_bytes(tensor):
    """From its first element to its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def ranges_of(tensors):
    return [(tensor.data_ptr(), spanned_bytes(tensor)) for tensor in tensors if tensor.is_cuda]


def is_too_large(tensors):
    """Whether the machine is set to skip work on these."""
    return _MAX_COMPUTED_BYTES and any(spanned_bytes(t) > _MAX_COMPUTED_BYTES for t in tensors)


def zero(tensor):
    """Unless it has gaps. It then takes none of the host's memory."""
    if spanned_bytes(tensor) == tensor.nbytes:
        driver.simulator_zero(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, each) for each in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(function, each) for each in value)
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    return value


def tensors_in(*values):
    found = []
    map_tensors(found.append, values)
    return found


def on_host(value):
    """With a CPU tensor over the same memory in place of each CUDA tensor."""
    return map_tensors(_host_view, value)


def _host_view(tensor):
    if not tensor.is_cuda:
        return tensor
    with torch.inference_mode(False):
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
        address, nbytes = tensor.data_ptr(), spanned_bytes(tensor)
        storage = torch._C._construct_storage_from_data_pointer(address, CPU, nbytes)
        view = torch.empty(0, dtype=tensor.dtype, device=CPU)
        return view.set_(storage, 0, tensor.shape, tensor.stride())
