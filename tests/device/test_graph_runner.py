"""On CPU the compiled path runs over the same static buffer that CUDA graphs read."""

import pytest
import torch

from raypool import ConfigError, GraphRunner

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
TILE = (4, 8)  # four rows


@pytest.fixture(scope="module", params=DEVICES)
def runner(request):
    torch.manual_seed(0)
    tower = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    runner = GraphRunner(tower.to(request.param), TILE, buckets=[8, 16, 32], device=request.param)
    assert runner.buckets == [8, 16, 32], runner.status
    return runner


def images(*tiles):
    return [torch.randn(count, *TILE) for count in tiles]


def assert_equals_eager(runner, batch, bucket):
    before = runner.status.graph_runs
    graphed = runner.run(batch, bucket)
    assert runner.status.graph_runs == before + 1
    for image, rows in zip(batch, graphed, strict=True):
        torch.testing.assert_close(rows, runner.run([image], None)[0], atol=1e-4, rtol=1e-4)
    return graphed


def test_small_then_large_then_the_same_small_image(runner):
    small = images(1)
    (first,) = assert_equals_eager(runner, small, 8)
    assert_equals_eager(runner, images(8), 32)
    assert_equals_eager(runner, images(2), 8)
    assert assert_equals_eager(runner, small, 8)[0].equal(first)


def test_equal_totals_split_differently(runner):
    for split in [(1, 3), (2, 2), (3, 1), (1, 1, 1, 1)]:
        assert_equals_eager(runner, images(*split), 16)


def test_nans_left_in_the_padding_are_cleared_and_the_buffer_stays_put(runner):
    address = runner._input.data_ptr()
    runner.run([torch.full((8, *TILE), torch.nan)], 32)
    assert_equals_eager(runner, images(2, 3), 32)
    assert not runner._input[5:].any()
    assert runner._input.data_ptr() == address


def test_a_batch_that_does_not_fit_its_buffer_is_refused(runner):
    with pytest.raises(ValueError, match="no graph holds 12 rows at 8"):
        runner.run(images(3), 8)
    with pytest.raises(ValueError, match=r"expected tiles of \[4, 8\]"):
        runner.run([torch.ones(1, 1, 8)], 8)  # which would broadcast into the buffer


def test_a_bucket_must_be_whole_tiles():
    with pytest.raises(ConfigError, match=r"\[6\] are not multiples of a tile's 4 rows"):
        GraphRunner(lambda tiles: tiles, TILE, buckets=[4, 6])


def fails_to_compile(forward):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("compile", "cause"),
    [(lambda forward: forward, "differs from eager"), (fails_to_compile, "no")],
)
def test_a_mismatch_or_a_failed_capture_warns_and_runs_eagerly(monkeypatch, caplog, compile, cause):
    monkeypatch.setattr(torch, "compile", compile)
    # Padding changes this function's result, as it mixes tiles.
    runner = GraphRunner(lambda tiles: tiles + tiles.mean(0), TILE, buckets=[16], device="cpu")
    assert (runner.buckets, runner.status.graphs) == ([], "failed")
    assert cause in runner.status.eager_reason and "The tower runs eagerly" in caplog.text
    assert runner.run([torch.ones(1, *TILE)], 16)[0].eq(2).all()


@pytest.mark.cuda
def test_a_tower_that_reads_back_from_the_gpu_runs_eagerly_and_spoils_nothing(caplog):
    stream = torch.cuda.current_stream()
    runner = GraphRunner(lambda tiles: tiles + tiles.numel() * tiles[0, 0, 0].item(), TILE)
    assert (runner.buckets, runner.status.graphs) == ([], "failed")
    assert "captur" in runner.status.eager_reason and "The tower runs eagerly" in caplog.text
    assert runner.run([torch.ones(1, *TILE)], 16)[0].eq(33).all()
    assert torch.cuda.current_stream() == stream
    assert torch.randn(4, device="cuda").isfinite().all()
    assert GraphRunner(torch.tanh, TILE).status.graphs == "ready"
