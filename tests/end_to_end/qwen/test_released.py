"""The routes, metrics and counters that the release had."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.released import surface
from tests.support.prompts import picture, user

pytestmark = pytest.mark.slow

RELEASED = surface.released()


@pytest.fixture(scope="module", autouse=True)
def used(server):
    server.chat([user(picture(121, (96, 64)))], max_tokens=1)


def test_metrics_and_their_stages(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {*RELEASED["metrics"]} <= {sample.name for sample in samples}
    assert {*RELEASED["stages"]} <= {sample.labels.get("stage") for sample in samples}


def test_counters(server):
    stats = server.stats()
    for name in RELEASED["counters"]:
        group, _, field = name.partition(".")
        first = stats[group][0] if isinstance(stats[group], list) else stats[group]
        assert not field or field in first, name


@pytest.mark.parametrize("route", RELEASED["routes"])
def test_routes(server, route):
    assert server.http.request(*route.split(), json={}).status_code in (200, 400)
