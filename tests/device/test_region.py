import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from raypool.device.region import Extent, Region, RegionReader
from raypool.errors import ConfigError
from raypool.media.rows import to_rows

SIZE = 1 << 22
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def region():
    with closing(Region(SIZE)) as region:
        yield region


def write(region, offset, *tensors):
    return region.write([(offset, sum(t.nbytes for t in tensors))], [*map(to_rows, tensors)])


def settled(reader, device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return reader.finished()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tiles_written_side_by_side_load_as_one_image(region, device, dtype):
    image, other = torch.randn(70, 33).to(dtype), torch.randn(5, 33).to(dtype)
    runs = [(9001, 7), (20_000, image.nbytes - 3007), (0, 3000)]  # which cut tiles and numbers
    first = region.write(runs, [to_rows(tile) for tile in image.split(32)])
    last = write(region, SIZE - other.nbytes, other)

    with closing(RegionReader(region.path, device)) as reader:
        loaded = [reader.load(first), reader.load(last)]
        assert settled(reader, device) == [first, last] and reader.finished() == []
        write(region, 0, torch.zeros_like(image))  # the place is free again

    torch.testing.assert_close(loaded, [image.to(device), other.to(device)], rtol=0, atol=0)


def test_a_large_image_is_written_by_several_threads_across_its_runs():
    image = torch.randn(3001, 1024)
    runs = [(7 << 20, image.nbytes - 5_000_001), (1, 5_000_001)]
    with closing(Region(16 << 20)) as region, closing(RegionReader(region.path, CPU)) as reader:
        extent = region.write(runs, [to_rows(tile) for tile in image.split(2500)])
        assert torch.equal(reader.load(extent), image)


def test_what_does_not_fit_is_refused_and_writes_nothing(region):
    ones = to_rows(torch.ones(2, 8))
    for run, pieces, cause in [
        ((SIZE - 64, 128), [ones, ones], "outside a region"),
        ((-64, 64), [ones], "outside a region"),
        ((0, 66), [ones], "do not fill"),
        ((0, 72), [ones, to_rows(torch.ones(2, 1))], "one width and dtype"),
        ((0, 96), [ones, to_rows(torch.ones(2, 8).half())], "one width and dtype"),
    ]:
        with pytest.raises(ValueError, match=cause):
            region.write([run], pieces)
    assert not RegionReader(region.path, CPU).load(Extent([(0, SIZE)], (SIZE,), "uint8")).any()


def test_a_region_too_large_for_shared_memory_names_the_remedy():
    with pytest.raises(ConfigError, match=r"/dev/shm cannot hold .* --shm-size"):
        Region(shutil.disk_usage("/dev/shm").total + (1 << 60))


WRITER = """
import torch
from raypool.device.region import Region
from raypool.media.rows import to_rows

print((region := Region(1 << 20)).path, flush=True)
print(region.write([(0, 128)], [to_rows(torch.full((4, 8), float(input())))]).shape, flush=True)
input()
"""


def test_ranks_see_what_another_process_writes_and_its_death_leaves_no_file(device):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER], **pipes) as writer:
        try:
            path = writer.stdout.readline().strip()
            ranks = [RegionReader(path, device) for _ in range(2)]
            print(7, file=writer.stdin, flush=True)
            assert writer.stdout.readline() == "(4, 8)\n"
            assert Path(path).stat().st_nlink == 0  # so the kernel frees it with its last user
        finally:
            writer.kill()
    assert not os.path.lexists(path)
    assert all(rank.load(Extent([(0, 128)], (4, 8), "float32")).eq(7).all() for rank in ranks)


@pytest.mark.cuda
def test_a_load_is_unfinished_until_its_copy_ends_and_the_model_waits_for_it(region, stall):
    image = torch.randn(512, 1024)
    with closing(RegionReader(region.path, CUDA)) as reader:
        reader.load(write(region, 0, -image)).clone()  # allocating would wait
        settled(reader, CUDA)
        extent = write(region, 0, image)

        stall(reader._stream)
        used = reader.load(extent).clone()
        assert reader.finished() == []

        assert used.cpu().equal(image) and settled(reader, CUDA) == [extent]


@pytest.mark.cuda
def test_rows_that_the_model_still_reads_are_not_overwritten_by_the_next_load(region, stall):
    zeros = write(region, 0, torch.zeros(512, 1024))
    ones = write(region, SIZE // 2, torch.ones(512, 1024))
    with closing(RegionReader(region.path, CUDA)) as reader:
        used = reader.load(ones).clone()
        rows = reader.load(zeros)
        stall(torch.cuda.current_stream())
        used.copy_(rows)
        del rows
        reader.load(ones)
        assert not used.any()


@pytest.mark.cuda
def test_a_region_that_cannot_be_pinned_still_loads(region, monkeypatch, caplog):
    image = torch.randn(8, 8)
    extent = write(region, 0, image)
    with closing(RegionReader(region.path, CUDA)) as first:
        # CUDA refuses to pin the same memory twice.
        monkeypatch.setattr("raypool.device.region._mapped", lambda _: first._bytes)
        with closing(RegionReader(region.path, CUDA)) as second:
            assert (second.load(extent) + 0).cpu().equal(image)
    assert "cannot pin the staging region" in caplog.text


@pytest.mark.cuda
def test_a_reader_pins_the_region_until_it_is_closed_or_dropped(region):
    closed, dropped = RegionReader(region.path, CUDA), RegionReader(region.path, CUDA)
    mappings = closed._bytes, dropped._bytes
    assert all(mapping.is_pinned() for mapping in mappings)
    closed.close()
    del dropped
    assert not any(mapping.is_pinned() for mapping in mappings)
