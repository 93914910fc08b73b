import pytest

from raypool import ConfigError
from raypool.config import RouterConfig
from raypool.protocol.encoder import DEFAULT_BATCH_COST, BatchLimits, EncoderInfo, doubling


def choose(buckets, backend_budget=None, **router):
    return BatchLimits.choose(RouterConfig(**router), EncoderInfo(buckets, backend_budget, None, 8))


def test_the_budget_is_the_users_or_the_backends_or_the_top_bucket():
    assert choose((64, 16), 32, max_batch_cost=20) == BatchLimits((16, 64), 20)
    assert choose((64, 16), 32).max_cost == 32
    assert choose((64, 16)).max_cost == 64
    assert choose(()).max_cost == DEFAULT_BATCH_COST


def test_the_buckets_must_cover_the_budget():
    with pytest.raises(ConfigError, match=r"router.max_batch_cost is 65, but the top bucket is 64"):
        choose((64,), max_batch_cost=65)
    with pytest.raises(ConfigError, match="the backend's max_batch_cost is 65"):
        choose((64,), 65)


def test_doubling_ends_on_the_top():
    assert doubling(64, 300) == (64, 128, 256, 300)
    assert doubling(64, 10) == (10,)
