"""Simulated H100s, on which unmodified raypool, vLLM and torch take their CUDA paths.

It has two halves, and `machine.py` gives a process both through its environment.

- `driver/` is a library that stands in for the CUDA runtime, the driver and NVML. Device memory is
  host memory. torch's real allocator, streams, events and graph pools run above it. It checks the
  order of streams, and reports any compiled kernel that is launched, as none can run.
- The Python modules replace those kernels, as `hooks.py` sees their libraries being imported.
  `operators.py` runs torch's on the CPU, `triton_kernels.py` runs Triton's in its interpreter, and
  `vllm_kernels.py` has vLLM's in plain PyTorch. All go through `launch.py`, which tells the driver
  what each reads and writes, and records and replays CUDA graphs.

A race or a kernel that did not run is a *finding*, and fails the test that caused it.
docs/gpu.md says what the simulation can and cannot show.
"""
