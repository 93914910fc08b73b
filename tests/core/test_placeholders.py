import pytest

from raypool import BadRequestError, RaypoolError
from raypool.core.placeholders import Span, expand_markers
from raypool.types import Layout

ROW = 9


def test_each_marker_becomes_its_images_span_and_text_takes_no_rows():
    layouts = [Layout(2), Layout(3, tokens=(5, ROW, ROW, 6, ROW))]
    tokens, spans = expand_markers([ROW, 7, 8, 7, 7, 8, 1], [7, 8], layouts, ROW)
    assert tokens == [ROW, ROW, ROW, 7, 5, ROW, ROW, 6, ROW, 1]
    assert spans == [Span(1, (True, True)), Span(4, (False, True, True, False, True))]


def test_a_template_without_a_marker_is_a_400():
    with pytest.raises(BadRequestError, match="0 image markers for 1 images"):
        expand_markers([1, 2], [7], [Layout(2)], ROW)


def test_a_span_needs_one_image_token_per_row():
    with pytest.raises(RaypoolError, match=r"image_token_id \(9\) 1 times, for an image of cost 2"):
        expand_markers([7], [7], [Layout(2, tokens=(5, ROW))], ROW)
