"""On an upgrade of vLLM, these fail for each name in names.py or routes.py that has changed."""

from pathlib import Path

import pytest

from raypool.vllm_compat.names import Flag, Method, Metric, Transport, Variable
from raypool.vllm_compat.routes import ROUTES, why_not_served
from tests.support.vllm_surface import declared_routes


def names(group):
    values = (value for name, value in vars(group).items() if name.isupper())
    return {name for value in values for name in ([value] if isinstance(value, str) else value)}


@pytest.mark.slow
def test_vllm_has_each_flag_variable_method_and_transport():
    from vllm import envs
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.v1.worker.gpu_worker import Worker

    from raypool.vllm_compat.args import serve_parser

    assert names(Flag) - {action.dest for action in serve_parser()._actions} == set()
    assert names(Variable) - envs.environment_variables.keys() == set()
    assert names(Method) - {*dir(Worker)} == set()
    assert names(Transport) - {*WeightTransferEngineFactory._registry} == set()


def test_vllm_has_each_metric():
    import vllm

    source = (Path(vllm.__file__).parent / "v1" / "metrics" / "loggers.py").read_text()
    defined = (name.removesuffix("_total") for name in names(Metric) - {Metric.PREFIX})
    assert [name for name in defined if f'name="{name}"' not in source] == []


def test_the_table_has_exactly_vllms_routes():
    assert {path for _, path in declared_routes()} == ROUTES.keys()


def test_a_route_that_is_refused_or_off_says_why():
    assert "use /v1/chat/completions" in why_not_served("/v1/decisions/")
    assert "VLLM_SERVER_DEV_MODE=1" in why_not_served("/pause")
    assert "start a pool with --runner pooling" in why_not_served("/v2/rerank")
    assert "exactly one label" in why_not_served("/score", "classify")
    assert why_not_served("/v1/models") is why_not_served("/nowhere") is None
