"""The paced model's times, and what its GPU charges for raypool's own copies."""

from types import SimpleNamespace

import pytest
import torch

from raypool.bench import paced_gpu
from raypool.bench.paced import SHAPES, Machine, Pace
from raypool.bench.paced_gpu import OnGpu, PacedGpu
from raypool.device.download import Download
from raypool.device.region import Extent, Region, RegionReader, RegionSaver

ROWS, WIDTH = 256, 2048
NBYTES = 4 * ROWS * WIDTH


def test_the_8b_shape_has_an_h100s_estimated_times():
    shape = SHAPES["paced-8b"]
    times_ms = shape.tower_s(2040) * 1000, shape.step_s(2040) * 1000, shape.step_s(1) * 1000
    assert [*map(round, times_ms)] == [40, 47, 6]
    assert round(Pace(shape, Machine(gpus=4, slowdown=10)).screenshots_per_s, 1) == 4.6


def test_each_crossing_of_the_bus_is_counted_once_and_moves_no_data(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", torch.Tensor.copy_)  # to undo `install`
    (gpu := PacedGpu(slowdown=1)).install()
    region, extent = Region(NBYTES), Extent([(0, NBYTES)], (ROWS, WIDTH), "float32")
    region.view(0, NBYTES)[:] = 7

    (rows,) = Download([OnGpu.empty(ROWS, WIDTH)], torch.float32).wait()
    assert gpu.bus_bytes == rows.data.nbytes == NBYTES
    RegionReader(region.path, torch.device("cpu")).load(extent)
    assert gpu.bus_bytes == 2 * NBYTES
    assert RegionSaver(region.path, torch.device("cpu")).save(OnGpu.empty(ROWS, WIDTH), extent)()
    assert gpu.bus_bytes == 3 * NBYTES and (region.view(0, NBYTES) == 7).all()
    region.close()


@pytest.mark.parametrize(("is_shared", "seconds"), [(False, 1), (True, 2)])
def test_a_busy_encoder_halves_the_speed_of_the_engine_on_its_gpu(
    tmp_path, monkeypatch, is_shared, seconds
):
    now_s = [0.0]
    monkeypatch.setattr(
        paced_gpu,
        "time",
        SimpleNamespace(
            perf_counter=lambda: now_s[0], sleep=lambda s: now_s.append(now_s.pop() + s + 1e-9)
        ),
    )
    engine, encoder = (
        PacedGpu(1, tmp_path if is_shared else None, seat) for seat in ("engine", "encoder")
    )
    encoder._is_busy[1] = 1
    engine.compute(1)
    assert now_s[0] == pytest.approx(seconds, rel=1e-3)
