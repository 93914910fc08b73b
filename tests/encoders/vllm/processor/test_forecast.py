import pytest
from PIL import ExifTags, Image

from raypool import Config, Media
from raypool.encoders.vllm.processor.forecast import Forecast, Forecaster
from raypool.encoders.vllm.processor.images import process_image
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.tensors import size_of
from raypool.media.decode import declared_size
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import FAMILIES, build
from tests.support.prompts import encode, picture

pytestmark = pytest.mark.slow
OTHERS = [pytest.param(each, marks=pytest.mark.extended) for each in FAMILIES if each != "qwen3_vl"]


@pytest.mark.parametrize("family", ["qwen3_vl", *OTHERS])
def test_a_forecast_is_never_too_large_and_exact_for_a_square(family, tmp_path):
    model = model_config(Config(model=build(family, tmp_path)))
    forecaster, processor = Forecaster(model), MediaProcessor(model)
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6

    def forecast(file):
        return forecaster(declared_size(file))

    def real(file):
        item, layout = process_image(processor, Media(file))
        return Forecast(layout.cost, size_of(item))

    sizes = (1920, 1080), (333, 901), (64, 48), (5, 90), (3, 90)
    files = [encode(Image.new("L", (900, 200)), "JPEG", exif=turned)]
    for file in [*files, *(encode(Image.new("RGB", size)) for size in sizes)]:
        assert all(told <= actual for told, actual in zip(forecast(file), real(file), strict=True))
    square = picture(0, (500, 500))
    assert forecast(square) == real(square)
