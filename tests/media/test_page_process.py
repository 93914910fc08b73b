"""A page that takes too much is refused, and the next one is drawn."""

import zlib
from functools import partial

import pytest

from raypool import BadRequestError
from raypool.config import MediaConfig
from raypool.media.page_process import PageProcess
from raypool.media.pages import request_page
from tests.support.pdfs import numbered, pdf, stream

LIMITS = MediaConfig(max_page_memory="300MiB")


def endless():
    """Each form draws the next one twice, and the last one fills the page."""
    keys = b"/Subtype/Form/BBox[0 0 2000 2000]/Resources<</XObject<</X %d 0 R>>>>"
    forms = [stream(b"/X Do /X Do", keys % (5 + depth)) for depth in range(14)]
    last = stream(b"0 0 m 2000 1 l 1999 2000 l 1 1999 l f " * 4, keys % 3)
    return pdf(b"/X Do", size=(2000, 2000), objects=[*forms, last])


def draw(process, file, number=1, limits=LIMITS):
    return process.run(partial(request_page, file, number, limits), limits)


def test_a_page_that_inflates_past_the_limit_is_refused():
    process = PageProcess()
    bomb = pdf(zlib.compress(b" " * 400_000_000, 1), keys=b"/Filter/FlateDecode")
    with pytest.raises(BadRequestError, match=r"media\.max_page_memory \(300"):
        draw(process, bomb)
    assert draw(process, numbered(3), 2) == request_page(numbered(3), 2, LIMITS)
    with pytest.raises(BadRequestError, match="not a PDF"):
        draw(process, b"name,sum")


def test_a_page_that_draws_without_end_is_refused():
    with pytest.raises(BadRequestError, match=r"media\.page_timeout_s \(0\.5"):
        draw(PageProcess(), endless(), limits=MediaConfig(page_timeout_s=0.5))
