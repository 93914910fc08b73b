import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raypool.device.download import Download, _side_stream
from raypool.media.rows import to_tensor

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def arrived(download):
    with ThreadPoolExecutor(1) as other:
        return [to_tensor(rows) for rows in other.submit(download.wait).result()]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_image_arrives_in_the_models_dtype_although_its_buffer_is_reused(device, dtype):
    buffer = torch.randn(8, 100, device=device).T  # not contiguous
    expected = [rows.to("cpu", dtype, copy=True) for rows in buffer.split([1, 60, 39])]
    download = Download(buffer.split([1, 60, 39]), dtype)
    buffer.zero_()  # as a graph's next replay does
    torch.testing.assert_close(arrived(download), expected, rtol=0, atol=0)


def test_a_batch_may_mix_devices_and_need_gradients(device):
    tensors = [torch.ones(2, 4, device=device, requires_grad=True), torch.full((3, 4), 2.0)]
    for batch in (tensors, tensors[::-1]):
        expected = [rows.detach().cpu() for rows in batch]
        torch.testing.assert_close(arrived(Download(batch, torch.float32)), expected)


def test_a_stored_image_holds_nothing_of_its_batch(device):
    small, _ = Download(torch.ones(1000, 8, device=device).split([2, 998]), torch.float32).wait()
    assert len(pickle.dumps(small, protocol=5)) < 1000


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_found_anywhere(device, dtype, value):
    for place in (0, 1, 17, 70_001, -2, -1):
        batch = torch.randn(301, 333, device=device)
        batch.view(-1)[place] = value
        with pytest.raises(ValueError, match="not finite"):
            Download(batch.split(100), dtype)


def test_a_value_that_overflows_the_models_dtype_is_not_finite(device):
    with pytest.raises(ValueError, match="not finite"):
        Download([torch.full((1, 1), 1e5, device=device)], torch.float16)


@pytest.mark.cuda
def test_the_tower_goes_on_while_rows_cross_and_does_not_harm_them(stall):
    batches = [torch.randn(512, 1024, device="cuda") for _ in range(3)]
    # Allocating waits for the device, so fill torch's caches first.
    for download in [Download([batch + 1], torch.float32) for batch in batches]:
        download.wait()
    del download

    stall(side := _side_stream(batches[0].device))
    downloads = [Download([batch], torch.float32) for batch in batches]
    assert not side.query()

    for download, batch in zip(downloads, batches, strict=True):
        (rows,) = arrived(download)
        assert rows.is_pinned() and rows.equal(batch.cpu())


@pytest.mark.cuda
def test_pinned_memory_is_reused_only_after_its_rows_are_gone():
    def download(value):
        return Download([torch.full((512, 1024), value, device="cuda")], torch.float32).wait()[0]

    kept = download(-1.0)
    addresses = {download(float(value)).data.ctypes.data for value in range(50)}
    assert len(addresses) < 10 and to_tensor(kept).eq(-1).all()
