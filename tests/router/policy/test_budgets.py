import pytest

from raypool import Config, ConfigError
from raypool.engine.slots import region_bytes
from raypool.protocol.engine import EngineInfo, Neighbours, SharedMemory
from raypool.router.policy.budgets import Budgets

MB, GB = 1 << 20, 1 << 30
ENGINE = EngineInfo(32768, 16384, 999, 256, 0, region_bytes=2 * GB, largest_image=16384)


def test_the_defaults_fit_any_store_and_start_up_counts_the_largest_images():
    for store in (GB, 100 * GB):
        (line,) = Budgets.choose(Config(model="m"), store, 32 << 10).describe(store, ENGINE)
    assert line == (
        "The cache has room for 80 images of the largest size (512.0MiB each, 40.0GiB in all). "
        "Each engine's staging region has room for 4"
    )


def test_a_size_that_is_given_stands_and_may_earn_a_warning():
    config = Config(model="m", cache={"max_size": "9GiB", "max_pixels_size": 0})
    budgets = Budgets.choose(config, 10 * GB, 1)
    assert (budgets.rows, budgets.pixels) == (9 * GB, 0)
    assert "may spill" in next(budgets.describe(10 * GB, None))


def unused(nbytes):
    return SharedMemory(total_bytes=nbytes, free_bytes=nbytes)


@pytest.mark.parametrize(
    ("given", "least", "shared", "expected"),
    [
        (None, 512 * MB, 100 * GB, 2 * GB),
        (None, 512 * MB, 4 * GB, GB),
        (None, MB, 100 * GB, 128 * MB),
        (None, MB, 64 * MB, 16 * MB),
        (3 * MB, MB, 100 * GB, 3 * MB),
    ],
)
def test_a_region_follows_the_model_and_the_shared_memory(given, least, shared, expected):
    assert region_bytes(given, least, 0, unused(shared), Neighbours()) == expected


@pytest.mark.parametrize("store", [5 * GB, 15 * GB])
def test_the_engines_of_a_node_share_a_quarter_of_its_shared_memory(store):
    eight = Neighbours(engines_on_node=8, store_bytes=store)
    assert 8 * region_bytes(None, 256 * MB, 4 * GB, unused(16 * GB), eight) == 4 * GB


@pytest.mark.parametrize(
    ("given", "least", "shared", "engines", "store"),
    [
        (None, 512 * MB, 64 * MB, 1, GB),
        (None, 2 * GB, 16 * GB, 8, 5 * GB),
        (2 * GB, 512 * MB, 16 * GB, 8, 5 * GB),
        (GB + 1, 512 * MB, 16 * GB, 8, 15 * GB),
    ],
)
def test_regions_that_do_not_fit_together_are_refused(given, least, shared, engines, store):
    neighbours = Neighbours(engines_on_node=engines, store_bytes=store)
    with pytest.raises(ConfigError, match=f"the {engines} engine.*/dev/shm has.*--shm-size"):
        region_bytes(given, least, 0, unused(shared), neighbours)


def test_a_region_must_hold_one_image():
    with pytest.raises(
        ConfigError, match=r"engine\.region_size is 9 bytes.* 10 bytes of embeddings"
    ):
        region_bytes(9, 10, 0, unused(GB), Neighbours())


def test_a_region_has_room_for_the_longest_clip_unless_it_is_given_less():
    assert region_bytes(None, GB, 9 * GB, unused(100 * GB), Neighbours()) == 10 * GB
    assert region_bytes(None, GB, 9 * GB, unused(8 * GB), Neighbours()) == 2 * GB
    assert region_bytes(GB, GB, 9 * GB, unused(100 * GB), Neighbours()) == GB


def test_a_region_shrinks_where_others_have_filled_the_shared_memory():
    nearly_full = SharedMemory(total_bytes=16 * GB, free_bytes=800 * MB)
    assert region_bytes(None, 512 * MB, 0, nearly_full, Neighbours()) == 512 * MB
