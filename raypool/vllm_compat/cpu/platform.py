"""vLLM's CPU platform, with the reference kernels in place of the compiled ones."""

import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from raypool.vllm_compat import private
from raypool.vllm_compat.cpu import activations, attention, batch, experts, gated_delta, sampling

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def init_cpu_memory_env(memory_nodes: list[int]) -> None:
    """Do nothing. The compiled kernel binds memory to NUMA nodes; here the system decides."""


KERNELS = (
    init_cpu_memory_env,
    *activations.KERNELS,
    *attention.KERNELS,
    *batch.KERNELS,
    *experts.KERNELS,
    *gated_delta.KERNELS,
    *sampling.KERNELS,
)


class ReferenceCpuPlatform(CpuPlatform):
    """The vLLM platform that runs on raypool's plain PyTorch kernels."""

    # With Inductor, the first request for log-probabilities would stall the engine on a compiler.
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On a known architecture vLLM reaches for Triton and for instruction-specific kernels.
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        private.install_kernels(KERNELS)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        super().update_block_size_for_backend(vllm_config)
        # A worker calls this once it has built the model, whose layers define vLLM's operator.
        private.replace_operator(gated_delta.cpu_gdn_attention_core)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if (cache_dtype := vllm_config.cache_config.cache_dtype) != "auto":
            raise ValueError(
                f"kv_cache_dtype={cache_dtype} needs a GPU or vLLM's own CPU build; "
                "raypool's reference CPU kernels support only 'auto'"
            )
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        vllm_config.compilation_config.custom_ops = ["none"]
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # vLLM moves a lone worker into one more process to bind its threads, which these kernels
        # do not do. That would only add an import of vLLM to every start.
        vllm_config.parallel_config.distributed_executor_backend = executor
