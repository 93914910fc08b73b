import pytest

from raypool import ConfigError
from raypool.encoders.runner import BatchRunner
from tests.support.backends import WIDTH, resolved


def start(backend="tests.support.backends:Configurable", graphs="auto", options=None, **rest):
    encoder = {"backend": backend, "options": options or {}, "graphs": graphs}
    return BatchRunner(resolved(encoder=encoder, **rest))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": {"image_token_id": 1000}}, "image_token_id is 1000, but .* from 0 to 999"),
        ({"options": {"image_token_id": -1}}, "image_token_id is -1"),
        ({"options": {"image_token_id": "<image>"}}, "image_token_id is '<image>'"),
        ({"options": {"buckets": [8], "max_batch_cost": 9}}, "is 9, but the top bucket is 8"),
        ({"options": {"shape": (4, 100)}}, f"width 100, but none takes {WIDTH}"),
        ({"options": {"shape": (5, WIDTH)}}, r"shape \[5, 256\] for an image of cost 4"),
        ({"needs_grid": True}, "M-RoPE, which needs `Preprocessed.grid`"),
        ({"backend": "embeddings", "needs_grid": True}, "M-RoPE"),
        ({"backend": "no.such:Class"}, "cannot import no.such:Class: ModuleNotFoundError"),
        ({"backend": "json:JSONDecoder"}, "not a subclass of raypool.EncoderBackend"),
        ({"backend": "embeddings", "options": {"projecter": "p"}}, "did you mean 'projector'"),
        ({"backend": "embeddings", "processor": {"size": 1}}, "backend does not use it"),
    ],
)
def test_a_backend_that_does_not_fit_fails_at_start_up(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        start(**settings)


def test_the_config_sets_or_empties_a_backends_buckets():
    assert start(router={"buckets": [8, 64]}).info.buckets == (8, 64)
    runner = start(options={"buckets": [8]}, graphs="off")
    assert runner.info.buckets == ()
    assert runner.graph_status().eager_reason == "encoder.graphs is off"


def test_rows_take_the_models_dtype_and_runs_are_counted():
    runner = start(options={"buckets": [8], "grid": (2, 2)}, needs_grid=True, dtype="bfloat16")
    (rows,) = runner.collect(runner.run([None], [4], 8))
    assert (rows.shape, rows.dtype) == ((4, WIDTH), "bfloat16")
    assert (runner.graph_status().graph_runs, runner.graph_status().eager_runs) == (1, 0)
