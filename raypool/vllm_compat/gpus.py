"""What NVIDIA's management library says of this process's GPUs. Asking does not start CUDA."""

from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml


def has_exclusive_gpu() -> bool:
    """Whether any is in the compute mode that admits one process only."""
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
