import random

import pytest
from PIL import ExifTags, Image

from raypool import Config, Media
from raypool.encoders.vllm.processor.forecast import Forecaster
from raypool.encoders.vllm.processor.images import process_image
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.tensors import size_of
from raypool.media.decode import declared_size
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import FAMILIES, build
from tests.support.prompts import encode, picture

pytestmark = pytest.mark.slow
OTHERS = [pytest.param(each, marks=pytest.mark.extended) for each in FAMILIES if each != "qwen3_vl"]


def forecast_and_real(config):
    """Two functions from a file to its cost and the bytes of its tensors."""
    model = model_config(config)
    forecaster, processor = Forecaster(model), MediaProcessor(model)

    def forecast(file):
        return forecaster.cost(size := declared_size(file)), forecaster.tensor_bytes(size)

    def real(file):
        item, layout = process_image(processor, Media(file))
        return layout.cost, size_of(item)

    return forecast, real


def check_forecasts(config):
    forecast, real = forecast_and_real(config)
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    chance = random.Random(0)
    sizes = [(1920, 1080), (333, 901), (64, 48), (5, 90), (3, 90)]
    sizes += [(chance.randint(10, 1200), chance.randint(10, 1200)) for _ in range(20)]
    files = [encode(Image.new("L", (900, 200)), "JPEG", exif=turned)]
    for file in [*files, *(encode(Image.new("RGB", size)) for size in sizes)]:
        assert all(told <= actual for told, actual in zip(forecast(file), real(file), strict=True))
    square = picture(0, (500, 500))
    (cost, nbytes), (real_cost, real_bytes) = forecast(square), real(square)
    assert cost == real_cost
    assert real_bytes - min(256, real_bytes / 1000) <= nbytes <= real_bytes  # less the item's grid


@pytest.mark.parametrize("family", ["qwen3_vl", *OTHERS])
def test_a_forecast_is_never_too_large_and_close_for_a_square(family, tmp_path):
    check_forecasts(Config(model=build(family, tmp_path)))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen3_vl", {"size": {"shortest_edge": 128 * 128, "longest_edge": 256 * 256}}),
        pytest.param("qwen2_5_vl", {"max_pixels": 224 * 224}, marks=pytest.mark.extended),
        pytest.param("gemma3", {"do_pan_and_scan": True}, marks=pytest.mark.extended),
        pytest.param("internvl", {"max_patches": 2}, marks=pytest.mark.extended),
    ],
)
def test_a_forecast_follows_the_pools_processor_settings(family, settings, tmp_path):
    check_forecasts(Config(model=build(family, tmp_path), processor=settings))


def test_a_formula_that_disagrees_with_the_processor_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr("raypool.vllm_compat.private.image_tokens", lambda _, s: [9999] * len(s))
    check_forecasts(Config(model=build("qwen3_vl", tmp_path)))


def test_further_sizes_do_not_run_the_processor(tmp_path, monkeypatch):
    forecaster = Forecaster(model_config(Config(model=build("qwen3_vl", tmp_path))))
    forecaster.tensor_bytes((100, 100))
    monkeypatch.setattr(MediaProcessor, "__call__", None)
    assert all(forecaster.tensor_bytes((side, 150)) for side in range(150, 250))
