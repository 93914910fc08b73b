"""What can be learnt about this process's GPUs without starting CUDA."""

import torch
from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml
from vllm.utils.platform_utils import cuda_is_in_bad_fork


def has_exclusive_gpu() -> bool:
    """Whether any visible GPU is in the compute mode that admits only one process."""
    if not current_platform.is_cuda():
        return False
    nvml, devices = import_pynvml(), range(current_platform.device_count())
    nvml.nvmlInit()
    try:
        gpus = map(current_platform.device_id_to_physical_device_id, devices)
        modes = (nvml.nvmlDeviceGetComputeMode(nvml.nvmlDeviceGetHandleByIndex(i)) for i in gpus)
        return nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS in modes
    finally:
        nvml.nvmlShutdown()


def has_lost_cuda() -> bool:
    """Whether this process was forked after an import had started CUDA, and so cannot use CUDA."""
    return cuda_is_in_bad_fork() and torch.cuda.device_count() > 0
