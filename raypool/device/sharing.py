"""How this process shares its GPU with others."""

import ctypes

import torch

_MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which torch does not pass on


def uses_mps() -> bool:
    """Whether this process has started CUDA as a client of NVIDIA's Multi-Process Service."""
    if not (torch.cuda.is_initialized() and torch.version.cuda):
        return False
    is_enabled, driver = ctypes.c_int(), ctypes.CDLL("libcuda.so.1")
    driver.cuDeviceGetAttribute(ctypes.byref(is_enabled), _MPS_ENABLED, torch.cuda.current_device())
    return bool(is_enabled.value)
