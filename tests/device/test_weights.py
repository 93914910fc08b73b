from io import BytesIO

import pytest
import torch

from raypool.device.weights import checksum, overwrite_tensors, write_tensors


def tensors(seed, device="cpu"):
    torch.manual_seed(seed)
    made = {
        "large": torch.randn(600, 1001).bfloat16(),
        "transposed": torch.randn(5, 7).t(),
        "odd bytes": torch.randint(255, [70_003], dtype=torch.uint8)[1:],
        "scale": torch.randn(()),
        "float8": torch.randn(3).to(torch.float8_e4m3fn),
        "empty": torch.empty(0, 3),
    }
    return {name: tensor.to(device) for name, tensor in made.items()}


def test_a_checksum_is_the_same_on_any_device(device):
    assert checksum(tensors(0, device)) == checksum(tensors(0))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w["large"].view(torch.int16)[-1, -1:].bitwise_xor_(1),
        lambda w: w["large"].view(torch.int16)[0, :1].bitwise_xor_(1),
        lambda w: w["large"].neg_(),
        lambda w: w["large"].copy_(w["large"].roll(2, 0)),
        lambda w: w["odd bytes"][-1:].add_(1),
        lambda w: w["scale"].neg_(),
        lambda w: w.update(transposed=w["transposed"].t()),
    ],
)
def test_a_checksum_shows_a_bit_a_sign_and_an_order(device, change):
    before = checksum(weights := tensors(0, device))
    change(weights)
    assert checksum(weights) != before


def test_weights_arrive_where_the_old_ones_were(device):
    new, own = tensors(0, device), tensors(1, device)
    addresses = [tensor.data_ptr() for tensor in own.values()]
    write_tensors(new, file := BytesIO())

    with pytest.raises(ValueError, match="bytes of weights"):
        overwrite_tensors(own, file.getbuffer()[1:])
    overwrite_tensors(own, file.getbuffer())

    assert all(own[name].float().equal(new[name].float()) for name in new)
    assert [tensor.data_ptr() for tensor in own.values()] == addresses
