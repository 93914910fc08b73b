"""The default backend in this process, on a tiny Qwen3-VL."""

import contextlib

import psutil
import pytest
import torch
from filelock import FileLock
from vllm.model_executor.layers.attention import mm_encoder_attention
from vllm.v1.attention.ops.vit_attn_wrappers import vit_torch_sdpa_wrapper

from raypool import Config, Media
from raypool.encoders.registry import resolve
from raypool.encoders.vllm.backend import VllmBackend
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.tower.compiler import Compiler
from raypool.encoders.vllm.tower.graphs import GraphedTower, Graphs
from raypool.encoders.vllm.tower.model import Tower
from raypool.errors import GraphError
from tests.support.prompts import picture
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

# By cost. Both splits of 40 have other shapes too.
SIZES = {4: (64, 64), 10: (160, 64), 20: (128, 160), 30: (192, 160), 96: (384, 256)}


@pytest.fixture(scope="module")
def config(qwen):
    return resolve(Config(model=qwen)).config


@pytest.fixture(scope="module")
def tower(config):
    return Tower(config)


@pytest.fixture(scope="module")
def item(tower):
    processor = MediaProcessor(tower.vllm_config.model_config)

    def item(cost, seed=0):
        result, layout = processor(Media(picture(seed, SIZES[cost])).image())
        assert layout.cost == cost
        return result

    return item


@contextlib.contextmanager
def built(config):
    backend = VllmBackend(config.model, config=config)
    backend.build(config.model)
    with contextlib.closing(backend):
        yield backend


def settled(backend):
    wait_until(lambda: backend.graph_status().graphs != "compiling")
    return backend.graph_status()


def assert_equal_alone(tower, items, rows):
    for one, got in zip(items, rows, strict=True):
        torch.testing.assert_close(got, tower.encode([one])[0], atol=1e-3, rtol=1e-4)


def test_a_failed_compile_warns_and_runs_eagerly(
    config, tower, item, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("RAYPOOL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sys.executable", "false")
    with built(config) as backend:
        assert "compiling failed with status 1" in settled(backend).eager_reason
        assert_equal_alone(tower, [item(10)], backend.forward_batch([item(10)], 64))
    assert "The tower runs eagerly: compiling failed" in caplog.text


def test_answers_do_not_wait_for_the_compiler(config, tower, item):
    folder = Compiler(config).folder
    Compiler(config).discard()
    folder.parent.mkdir(exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    lock.acquire()  # as if another encoder were compiling
    with built(config) as backend:
        assert_equal_alone(tower, [item(10)], backend.forward_batch([item(10)], 64))
        status = backend.graph_status()
        assert (status.graphs, status.eager_runs, status.graph_runs) == ("compiling", 1, 0)
        lock.release()
        compiler = psutil.Process(wait_until(lambda: backend._graphs._compiler._process).pid)
        for is_paused in (True, False):
            backend.pause_background_work(is_paused)
            wait_until(
                lambda paused=is_paused: (compiler.status() == psutil.STATUS_STOPPED) == paused, 30
            )
        assert settled(backend).graphs == "ready"


def test_the_compiled_tower_is_loaded_from_disk_and_equals_eager(config, tower, item, monkeypatch):
    Compiler(config).ensure()
    monkeypatch.setattr("sys.executable", "false")
    batches = [[item(4)], [item(4), item(96)], [item(10), item(30)], [item(20), item(20, 1)]]
    with built(config) as backend:
        assert settled(backend).graphs == "ready"
        for items in batches:
            assert_equal_alone(tower, items, backend.forward_batch(items, 128))
        assert backend.graph_status().graph_runs == len(batches)


def test_a_cached_program_that_disagrees_with_eager_never_serves(config, monkeypatch, caplog):
    folder = Compiler(config).ensure()
    monkeypatch.setattr(Compiler, "discard", lambda _: None)  # later tests need it
    forward = Tower.forward
    monkeypatch.setattr(Tower, "forward", lambda *args: [1.01 * rows for rows in forward(*args)])
    with built(config) as backend:
        assert "differs from eager" in settled(backend).eager_reason
    assert "differs from eager" in caplog.text and folder.exists()


def test_a_cached_program_for_other_inputs_is_not_reported_as_ready(config, monkeypatch):
    Compiler(config).ensure()
    monkeypatch.setattr(Compiler, "discard", lambda _: None)
    monkeypatch.setattr("raypool.encoders.vllm.tower.compiled._fits", lambda *_: False)
    with built(config) as backend:
        assert "do not accept the processor's output" in settled(backend).eager_reason


class Replay:
    """Stands in for a CUDA graph by running again on the buffers that were captured."""

    scale = 1

    def replay(self):
        output = self.model.encoder_cudagraph_forward({**self.captured.input_buffers})
        self.captured.output_buffer.copy_(self.scale * output)


def attend_like_flash(q, cu_seqlens, **kwargs):
    """The GPU's kernel skips what follows the last sequence. The CPU's wants it to be one too."""
    bounds = torch.cat([cu_seqlens, cu_seqlens.new_tensor([q.shape[1]])])
    return vit_torch_sdpa_wrapper(q=q, cu_seqlens=bounds, **kwargs)


@pytest.fixture
def graphs(tower, monkeypatch):
    """vLLM's CUDA graph manager, with its real buffers and padding, on the CPU."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Replay)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr("vllm.v1.worker.encoder_cudagraph.current_stream", lambda: None)
    monkeypatch.setattr(mm_encoder_attention, "vit_torch_sdpa_wrapper", attend_like_flash)
    graphs = Graphs(tower, [16, 48, 128])
    with torch.inference_mode():
        graphs.capture(graph_pool=object())
    for captured in graphs.budget_graphs["default"].values():
        captured.graph.model, captured.graph.captured = tower.model, captured
    return graphs


@pytest.fixture
def graphed(tower, graphs, item):
    graphed = GraphedTower(tower)
    graphed.adopt(graphs, item(4), tower.encode([item(4)])[0])
    return graphed


def runs(graphed):
    return graphed.status.graph_runs, graphed.status.eager_runs


def test_each_bucket_is_audited_once_and_then_serves(tower, graphed, item):
    for items, expected in [
        ([item(10)], (1, 0)),  # the bucket of the start-up sample
        ([item(10), item(30)], (1, 1)),
        ([item(20), item(20, 1)], (2, 1)),  # the same total, split differently
        ([item(96)], (2, 2)),
        ([item(96, 1)], (3, 2)),
        ([item(10)], (4, 2)),  # small again after large
        ([item(96), item(96, 1)], (4, 3)),  # over the top bucket
    ]:
        assert_equal_alone(tower, items, graphed.encode(items, graphed=True))
        assert runs(graphed) == expected


def test_nans_left_in_the_buffers_do_not_reach_real_rows(tower, graphs, graphed, item):
    with torch.inference_mode():
        for captured in graphs.budget_graphs["default"].values():
            for buffer in (*captured.input_buffers.values(), captured.output_buffer):
                if buffer is not None and buffer.is_floating_point():
                    buffer.fill_(torch.nan)
    assert_equal_alone(tower, [item(4)], graphed.encode([item(4)], graphed=True))
    assert runs(graphed) == (1, 0)


def test_a_bucket_that_disagrees_with_eager_never_serves(tower, graphs, graphed, item, caplog):
    graphs.budget_graphs["default"][48].graph.scale = 1.01
    for _ in range(2):
        assert_equal_alone(tower, [item(30)], graphed.encode([item(30)], graphed=True))
    assert runs(graphed) == (0, 2)
    assert "differs from eager" in graphed.status.eager_reason
    assert "The tower runs eagerly" in caplog.text


def test_graphs_that_fail_their_first_check_are_not_adopted(tower, graphs, item):
    graphs.budget_graphs["default"][16].graph.scale = torch.nan
    with pytest.raises(GraphError, match="differs from eager by nan"):
        GraphedTower(tower).adopt(graphs, item(4), tower.encode([item(4)])[0])


def test_a_failed_capture_warns_and_runs_eagerly(config, tower, item, monkeypatch, caplog):
    monkeypatch.setattr(tower, "on_cpu", False)  # so it tries CUDA, which this process lacks
    monkeypatch.setattr("raypool.encoders.vllm.backend.Tower", lambda *_: tower)
    with built(config) as backend:
        assert (backend.graph_status().graphs, backend.buckets) == ("failed", ())
        assert_equal_alone(tower, [item(10)], backend.forward_batch([item(10)], None))
    assert "The tower runs eagerly" in caplog.text
