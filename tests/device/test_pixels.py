import pickle

import pytest
import torch

from raypool.device.pixels import expanded, indexed

LEVELS = torch.randint(256, (2, 3, 128, 96), generator=torch.Generator().manual_seed(0))
CLIP = torch.tensor([[0.481, 0.458, 0.408], [0.269, 0.261, 0.276]])[..., None, None]
NORMALIZED = (LEVELS / 255 - CLIP[0]) / CLIP[1]


def travel(tensor, device):
    """What arrives, and how many bytes went."""
    sent = pickle.dumps(indexed(tensor))
    arrived = expanded(pickle.loads(sent), lambda each: each.to(device))
    assert arrived.device.type == device.type
    return arrived.cpu(), len(sent)


def same_bits(a, b):
    bits = (each.contiguous().view(torch.uint8) for each in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*bits)


@pytest.mark.parametrize(
    "tensor",
    [
        *(NORMALIZED.to(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        NORMALIZED.transpose(2, 3),
        LEVELS % 2,
        torch.where(LEVELS > 99, 0.0, -0.0),
    ],
)
def test_pixels_and_masks_travel_in_a_byte_each_and_arrive_bit_for_bit(tensor, device):
    arrived, size = travel(tensor, device)
    assert same_bits(arrived, tensor)
    assert size < 1.2 * tensor.numel()


@pytest.mark.parametrize(
    "tensor",
    [
        LEVELS + torch.arange(96) / 96,  # resized after normalizing, so with many levels
        1 + LEVELS % 2 * 1e-6,  # few levels, which 16 bits cannot tell apart
        torch.where(LEVELS > 99, torch.nan, torch.inf),
        LEVELS.to(torch.uint8),
        LEVELS > 99,
        NORMALIZED[:0],
        torch.tensor([1, 28, 28]),
    ],
)
def test_any_other_tensor_arrives_unchanged(tensor, device):
    assert same_bits(travel(tensor, device)[0], tensor)
