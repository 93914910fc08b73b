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


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_patches_of_two_equal_frames_travel_as_one(dtype, device):
    patches = LEVELS.view(-1, 3, 1, 256).expand(-1, -1, 2, -1).flatten(1).to(dtype)
    arrived, size = travel(patches, device)
    assert same_bits(arrived, patches)
    assert size < 0.51 * patches.nbytes


@pytest.mark.parametrize(
    "tensor",
    [
        LEVELS + torch.arange(96) / 96,  # resized after normalizing, so with many levels
        1 + LEVELS % 2 * 1e-6,  # few levels, which 16 bits cannot tell apart
        torch.where(LEVELS > 99, torch.nan, torch.inf),
        LEVELS.to(torch.uint8),
        LEVELS > 99,
        NORMALIZED[:0],
        LEVELS.view(-1, 6 * 16).to(torch.uint8),  # patches of two frames that differ
        torch.tensor([0.0, -0.0]).repeat(1024, 3),
        torch.tensor([1, 28, 28]),
    ],
)
def test_any_other_tensor_arrives_unchanged(tensor, device):
    assert same_bits(travel(tensor, device)[0], tensor)
