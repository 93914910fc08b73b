import pytest

from raypool import BadRequestError, RaypoolError
from raypool.encoders.placeholders import expand_markers, find_empty_span
from raypool.protocol.media import Layout

ROW = 9


def test_each_marker_becomes_its_images_span_and_text_takes_no_rows():
    layouts = [Layout(2), Layout(3, tokens=(5, ROW, ROW, 6, ROW))]
    tokens, spans = expand_markers([ROW, 7, 8, 7, 7, 8, 1], [7, 8], layouts, ROW)
    assert tokens == [ROW, ROW, ROW, 7, 5, ROW, ROW, 6, ROW, 1]
    assert spans == [range(1, 3), range(4, 9)]


def test_a_template_without_a_marker_is_a_400():
    with pytest.raises(BadRequestError, match="0 image markers for 1 images"):
        expand_markers([1, 2], [7], [Layout(2)], ROW)


def test_a_span_needs_one_image_token_per_row():
    with pytest.raises(RaypoolError, match=r"image_token_id \(9\) 1 times, for an image of cost 2"):
        expand_markers([7], [7], [Layout(2, tokens=(5, ROW))], ROW)


@pytest.mark.parametrize(
    ("prompt", "filled", "offset"),
    [
        ("ab iiii c", [], 3),
        ("vvvv", [], 0),
        ("a (i) b", [], 3),
        ("a (vv)", [], 3),
        ("(iiii) (iiii)", [(1, 4)], 8),
        ("i a (iiii)", [], 5),
        ("(iiii) (vv)", [(1, 4), (8, 2)], None),
        ("i ii a iii (i v) i", [], None),
        ("iiiii", [(0, 4)], None),
        ("", [], None),
    ],
)
def test_a_span_without_an_item_is_found_and_stray_placeholders_are_not(prompt, filled, offset):
    tokens, frames = [*prompt.encode()], {(ord("("), ord(")"))}
    assert find_empty_span(tokens, filled, b"iv", frames) == offset
