"""PngSuite and Dave Perrett's EXIF examples, from the folder that RAYPOOL_TEST_IMAGES names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from raypool import load_image
from tests.support.servers import ROOT

IMAGES = Path(os.environ.get("RAYPOOL_TEST_IMAGES", ROOT.parent / "shared" / "images"))
pytestmark = pytest.mark.skipif(not IMAGES.is_dir(), reason="the public test images are missing")


def pixels(path):
    return np.asarray(load_image(path.read_bytes()), dtype=float)


def test_pngsuite_decodes_to_its_dumps_on_white():
    dumps, wrong = sorted(IMAGES.glob("pngsuite/*.json")), []
    for dump in dumps:
        decoded = pixels(dump.with_suffix(".png"))
        rgba = np.array(json.loads(dump.read_text()), float).reshape(*decoded.shape[:2], 4)
        alpha = rgba[..., 3:] / 255
        if np.abs(decoded - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() > 2:
            wrong.append(dump.stem)
    assert len(dumps) > 100 and not wrong


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_eight_photos_are_one_upright_photo(orientation):
    upright, photo = (pixels(IMAGES / f"exif/Landscape_{n}.jpg") for n in (1, orientation))
    assert photo.shape == upright.shape == (1200, 1800, 3)
    # Each file was compressed on its own, so means of 20x20 pixels are compared.
    difference = np.abs((photo - upright).reshape(60, 20, 90, 20, 3).mean((1, 3)))
    difference[20:40, 35:55] = 0  # the digit
    assert difference.max() < 5 < np.abs(photo - upright[:, ::-1]).mean() / 4
