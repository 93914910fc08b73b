"""Drops the warnings that every start on the reference kernels prints and nobody can act on."""

import logging

_NOTICES = {
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),
    "vllm.config.model": ("Applying model_class_overrides",),
    "vllm.config.vllm": ("Enforce eager set", "Inductor compilation was disabled"),
    "vllm.platforms.cpu": ("Reset SSM cache type",),
    "vllm.utils.torch_utils": ("OMP_NUM_THREADS=%s is set",),
    "vllm.v1.worker.cpu_worker": ("%s is not found in LD_PRELOAD", "CPU backend doesn't allow"),
}


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_NOTICES[record.name])


def mute() -> None:
    for name in _NOTICES:
        logging.getLogger(name).addFilter(_is_news)
