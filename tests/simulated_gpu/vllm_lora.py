"""vLLM's two LoRA kernels in plain PyTorch. They run for every layer, too often to interpret."""

from functools import partial

from tests.simulated_gpu import launch
from tests.simulated_gpu.launch import Kernel, on_host


def replace_kernels(punica):
    punica.lora_shrink, punica.lora_expand = partial(_launch, _shrink), partial(_launch, _expand)


@launch.below_torch
def _launch(compute, inputs, weights, out, slots, *rest, **options):
    """`slots` has the slot of each token's adapter, or -1."""
    has_no_adapter, settings = rest[4], rest[6:]
    if has_no_adapter.item():
        return
    assert len(slots) == inputs.shape[-2]
    tensors = on_host([inputs, [*weights], out, slots])
    run = partial(compute, *tensors, *settings, **options)
    Kernel.of(compute.__name__, [inputs, *weights, out, slots], [out], run).launch()


def _products(inputs, weights, slots):
    """For each adapter: which tokens have it, and their product with its matrix."""
    for slot in set(slots.tolist()) - {-1}:
        matrix = weights[slot].reshape(weights.shape[-2:])
        yield slots == slot, inputs[slots == slot].double() @ matrix.double().T


def _shrink(inputs, stacks, out, slots, scale, **_):
    for weights, own in zip(stacks, out.zero_(), strict=True):
        for tokens, product in _products(inputs, weights, slots):
            own[tokens] = (scale * product).to(out.dtype)


def _expand(inputs, stacks, out, slots, offset_start=0, add_inputs=False):
    for weights, shrunk in zip(stacks, inputs, strict=True):
        own = out.narrow(1, offset_start, weights.shape[-2])
        for tokens, product in _products(shrunk, weights, slots):
            own[tokens] = (product + own[tokens] if add_inputs else product).to(out.dtype)
        offset_start += weights.shape[-2]
