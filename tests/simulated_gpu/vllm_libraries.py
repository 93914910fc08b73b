"""Keeps vLLM away from the libraries and kernels that only a real GPU can run."""

import torch

from tests.simulated_gpu import launch
from tests.simulated_gpu.launch import Kernel, on_host


def hide_flashinfer(utilities):
    utilities.has_flashinfer = lambda: False


def skip_compiling(warmup):
    warmup.JitWarmupRegistry.warmup = lambda self: None


def skip_tuning(warmup):
    steps = "flashinfer_autotune cutedsl_warmup _warmup_skinny_gemm _warmup_ll_bf16_router_gemm"
    for name in steps.split():
        assert hasattr(warmup, name), f"vLLM no longer has {name}"
        setattr(warmup, name, lambda *_, **__: None)


def sort_for_top_k(kernels):
    """That kernel's programs wait for each other, and the interpreter runs one at a time."""
    kernels.is_supported = lambda vocab_size: False


def point_to_the_driver(wrapper):
    """vLLM opens the CUDA runtime by its path, which would go past the preloaded library."""
    wrapper.find_loaded_library = lambda name: "libcuda.so.1"


def replace_nccl(module):
    """The ranks' collectives go over the Gloo group that vLLM has beside each NCCL group."""

    def init(self, cpu_group, device=None, device_group=None, unique_name="", *_, **__):
        module.DeviceCommunicatorBase.__init__(self, cpu_group, device, device_group, unique_name)
        for name in ("pynccl", "ca", "qr", "symm_mem", "fi_ar", "fi_pcie_ipc_ar", "aiter_ar"):
            setattr(self, f"{name}_comm", None)

    def all_reduce(self, tensor):
        return _collective(self.cpu_group, tensor, torch.empty_like(tensor), sum)

    def all_gather(self, tensor, dim=-1):
        shape = [*tensor.shape]
        shape[dim] *= self.world_size
        out = tensor.new_empty(shape)
        return _collective(self.cpu_group, tensor, out, lambda parts: torch.cat(parts, dim))

    communicator = module.CudaCommunicator
    communicator.__init__ = init
    communicator.all_reduce, communicator.all_gather = all_reduce, all_gather


@launch.below_torch
def _collective(group, tensor, out, combine):
    own, result = on_host(tensor), on_host(out)

    def compute():
        sent = own.double().contiguous()
        parts = [torch.empty_like(sent) for _ in range(group.size())]
        torch.distributed.all_gather(parts, sent, group=group)
        result.copy_(combine(parts))

    Kernel.of("a collective", [tensor], [out], compute).launch()
    return out
