"""Replaces each library's kernels just after it is imported, in every process on the machine."""

from wrapt import register_post_import_hook

HOOKS = {
    "torch": "operators:replace_once_cuda_starts",
    "triton.runtime.interpreter": "triton_kernels:adapt_interpreter",
    "vllm._C_stable_libtorch": "vllm_kernels:replace_operators",
    "vllm.vllm_flash_attn.flash_attn_interface": "vllm_attention:replace_flash_attention",
    "vllm.distributed.device_communicators.cuda_communicator": "vllm_libraries:replace_nccl",
    "vllm.distributed.device_communicators.cuda_wrapper": "vllm_libraries:point_to_the_driver",
    "vllm.model_executor.warmup.jit_warmup": "vllm_libraries:skip_compiling",
    "vllm.model_executor.warmup.kernel_warmup": "vllm_libraries:skip_tuning",
    "vllm.v1.sample.ops.topk_topp_triton": "vllm_libraries:sort_for_top_k",
    "vllm.lora.punica_wrapper.punica_gpu": "vllm_lora:replace_kernels",
    "vllm.utils.flashinfer": "vllm_libraries:hide_flashinfer",
}


def install():
    for module, hook in HOOKS.items():
        register_post_import_hook(f"{__package__}.{hook}", module)
