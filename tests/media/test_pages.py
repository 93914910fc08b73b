"""A page of a PDF is drawn whole, or refused with the cause."""

import base64
import zlib
from io import BytesIO

import numpy as np
import pikepdf
import pypdfium2 as pdfium
import pytest
from PIL import Image

from raypool import BadRequestError
from raypool.config import MediaConfig
from raypool.media.pages import count_pages, page_image, page_sizes, request_page
from raypool.media.samples import noise, png
from tests.support.clips import document
from tests.support.pdfs import (
    HELVETICA,
    WORDS,
    cid_font,
    form_page,
    numbered,
    pdf,
    picture_page,
    stream,
    wide_text,
)
from tests.support.prompts import encode

NOISE = noise((64, 64))
JPEG, RAW = encode(NOISE, "JPEG"), NOISE.tobytes()
FILLED = b"/FT/Tx/F 4/V(Sum 815)/DA(/F 20 Tf 0 g)"
GREY, RGB = b"/ColorSpace/DeviceGray/BitsPerComponent ", b"/ColorSpace/DeviceRGB/BitsPerComponent "
# No font has a glyph for this character, so these tests do not depend on the host's fonts.
NO_GLYPH = b"""begincmap 1 begincodespacerange <0000> <FFFF> endcodespacerange
1 beginbfchar <0041> <0378> endbfchar endcmap"""
UNKNOWN_FONT = cid_font(b"Rare", b"Identity-H/ToUnicode 4 0 R", b"Identity")
TYPE_3 = b"""<</Type/Font/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/FirstChar 83
/LastChar 83/Widths[1]/Encoding<</Differences[83/box]>>/CharProcs<</box 4 0 R>>>>"""


def drawn(file, number=1, dpi=144, **limits):
    return page_image(BytesIO(file), number, dpi, MediaConfig(**limits))


def ink(page):
    return (np.asarray(Image.open(BytesIO(page)).convert("L")) < 200).sum()


def xfa(config=b"", catalog=b""):
    form = b"<xdp:xdp xmlns:xdp='http://ns.adobe.com/xdp/'><config>%s</config></xdp:xdp>" % config
    return pdf(WORDS, catalog=b"/AcroForm<</Fields[]/XFA 4 0 R>>" + catalog, objects=[stream(form)])


def deflated(data, filter=b"/FlateDecode"):
    return pdf(data, keys=b"/Filter" + filter)


def in_a_form(data, content=b"/X Do"):
    keys = b"/Subtype/Form/BBox[0 0 144 72]/Filter/FlateDecode"
    return pdf(content, objects=[stream(data, keys)])


def with_an_altered_mask():
    about = b"/Subtype/Image/Width 64/Height 64"
    mask = zlib.compress(b"\xff" * 4096, 0).replace(b"\xff" * 2000, bytes(2000), 1)
    objects = [
        stream(RAW, about + RGB + b"8/SMask 5 0 R"),
        stream(mask, about + GREY + b"8/Filter/FlateDecode"),
    ]
    return pdf(b"144 0 0 72 0 0 cm /X Do", objects=objects)


STORED = zlib.compress(WORDS + b" q Q" * 20, 0)
ALTERED = STORED.replace(b"815", b"816")
CLEAN = {
    "with a checksum": deflated(STORED),
    "with its checksum reversed": deflated(STORED[:-4] + STORED[:-5:-1]),
    "with its checksum cut": deflated(STORED[:-1] + b"\n"),
    "without a checksum": deflated(STORED[:-4]),
    "flushed and never closed": deflated(
        (writer := zlib.compressobj()).compress(WORDS) + writer.flush(zlib.Z_SYNC_FLUSH)
    ),
    "beside a damaged form that it does not draw": in_a_form(ALTERED, WORDS),
    "text": pdf(WORDS),
    "blank": pdf(b""),
    "blank and deflated": pdf(zlib.compress(b"q Q"), keys=b"/Filter/FlateDecode"),
    "ligatures, tabs and bullets": pdf(WORDS.replace(b"Sum", rb"\256\011\267")),
    "a lone space": pdf(WORDS + b" BT /F 20 Tf 99 50 Td ( ) Tj ET"),
    "symbols": pdf(WORDS, font=HELVETICA.replace(b"Helvetica", b"ZapfDingbats")),
    "a Latin font that is not embedded": pdf(WORDS, font=HELVETICA.replace(b"Helvetica", b"Rare")),
    "Latin text in a Chinese font": pdf(wide_text("A 1"), font=cid_font()),
    "a scan's hidden text": pdf(wide_text("A", 3), font=UNKNOWN_FONT, objects=[stream(NO_GLYPH)]),
    "a Type 3 font": pdf(WORDS, font=TYPE_3, objects=[stream(b"1 0 d0 0 0 1 1 re f")]),
    "a form": form_page(FILLED, has_form=True),
    "a static XFA form": xfa(),
    "a link and a note": pdf(
        WORDS,
        page=b"/Annots[<</Subtype/Link>><</Subtype/Square/Rect[5 5 90 50]/C[1 0 0]>>]",
    ),
    "wrong offsets": pdf(WORDS).replace(b"1.7\n", b"1.7\n%moved\n"),
    "padding": pdf(WORDS) + bytes(70_000),
    "JPEG": picture_page(JPEG, b"/DCTDecode"),
    "JPEG without its last marker": picture_page(JPEG[:-2], b"/DCTDecode"),
    "deflated JPEG": picture_page(zlib.compress(JPEG), b"[/FlateDecode/DCTDecode]"),
    "JPEG 2000": picture_page(encode(NOISE, "JPEG2000"), b"/JPXDecode"),
    "deflated": picture_page(zlib.compress(RAW), b"/FlateDecode"),
    "a colour key": picture_page(RAW, b"", keys=RGB + b"8/Mask[0 9 0 9 0 9]"),
    "a stencil": picture_page(RAW[:512], b"", keys=b"/ImageMask true"),
    **{
        f"grey {n}": picture_page(RAW[: 512 * n], b"", keys=GREY + b"%d" % n) for n in (1, 2, 4, 16)
    },
    **{f"colour {n}": picture_page(RAW[: 1536 * n], b"", keys=RGB + b"%d" % n) for n in (1, 2, 4)},
    **{f"Pillow's {mode}": document([NOISE.convert(mode)]) for mode in ("1", "P", "CMYK", "RGBA")},
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_page_has_pdfiums_own_pixels_and_so_keeps_its_stored_key(name):
    drawn(CLEAN[name])  # PDFium's first use of its own substitute font differs from later ones
    plain = pdfium.PdfDocument(CLEAN[name])
    plain.init_forms()
    assert drawn(CLEAN[name]) == png(plain[0].render(2).to_pil().convert("RGB"))


@pytest.mark.parametrize(
    "field",
    [
        {"field": FILLED},
        {"field": FILLED, "look": None},
        {"field": FILLED, "page": b"/Rotate 90/CropBox[5 5 140 70]"},
        {"field": b"/F 4"},  # whose parent, with its type and value, stayed in the form
        {"field": b"/FT/Ch/Ff 131072/F 4/V(Sum 815)/Opt[(Sum 815)]/DA(/F 20 Tf 0 g)"},
    ],
)
def test_a_field_on_a_page_that_was_split_from_its_form_is_drawn(field):
    page = drawn(form_page(**field))
    assert page == drawn(form_page(**field, has_form=True)) and ink(page) > 1000


def test_a_hidden_field_stays_hidden():
    assert ink(drawn(form_page(FILLED.replace(b"/F 4", b"/F 2")))) == 0


def with_unknown_font(content):
    return pdf(content, font=UNKNOWN_FONT, objects=[stream(NO_GLYPH)])


FLAWED = {
    "no glyph": (with_unknown_font(wide_text("A")), "font 'Rare' is not embedded"),
    "no glyph, aslant": (with_unknown_font(b".7 .7 -.7 .7 30 0 cm " + wide_text("A")), "'Rare'"),
    "glyphs by number": (
        pdf(wide_text("$%"), font=cid_font(b"Calibri", b"Identity-H", b"Identity")),
        "font 'Calibri' is not embedded",
    ),
    "in a field": (
        form_page(FILLED, wide_text("$%"), font=cid_font(b"Calibri", b"Identity-H", b"Identity")),
        "font 'Calibri' is not embedded",
    ),
    "XFA": (xfa(catalog=b"/NeedsRendering true"), "dynamic XFA form"),
    "XFA by its config": (xfa(b"<dynamicRender>required</dynamicRender>"), "dynamic XFA form"),
    "portfolio": (pdf(WORDS, catalog=b"/Collection<</View/D>>"), "PDF portfolio"),
    "content": (pdf(b"not deflated", keys=b"/Filter/FlateDecode"), "content is damaged"),
    "altered content": (deflated(ALTERED), "content is damaged"),
    "a wrong header": (deflated(bytes(2) + STORED[2:]), "content is damaged"),
    "an altered form behind odd text": (
        in_a_form(ALTERED, rb"BT /F 9 Tf (\(Yes/No\) Do you? A/# Do) Tj ET /X Do"),
        "content is damaged",
    ),
    "an altered mask": (with_an_altered_mask(), "a picture on it is damaged"),
    "content that ends midway": (deflated(STORED[:-30]), "content is damaged"),
    "altered content in ASCII85": (
        deflated(base64.a85encode(ALTERED) + b"~>", b"[/ASCII85Decode/FlateDecode]"),
        "content is damaged",
    ),
    "an altered form": (in_a_form(ALTERED), "content is damaged"),
    "cut": (numbered(3).partition(b"(3 of")[0] + b"\ntrailer<</Root 1 0 R>>", "is damaged"),
    **{
        f"picture: {name}": (picture_page(data, filter), "a picture on it is damaged")
        for name, (data, filter) in {
            "no JPEG": (b"junk" * 50, b"/DCTDecode"),
            "half a JPEG": (JPEG[: len(JPEG) // 2], b"/DCTDecode"),
            "half a JPEG 2000": (encode(NOISE, "JPEG2000")[:6000], b"/JPXDecode"),
            "no JBIG2": (b"junk" * 50, b"/JBIG2Decode"),
            "not deflated": (b"junk" * 50, b"/FlateDecode"),
            "cut and deflated": (zlib.compress(RAW)[:9000], b"/FlateDecode"),
            "altered": (zlib.compress(RAW, 0).replace(RAW[900:990], bytes(90)), b"/FlateDecode"),
            "half its rows": (RAW[: len(RAW) // 2], b""),
            "empty": (b"", b""),
        }.items()
    },
}


@pytest.mark.parametrize("name", FLAWED)
def test_a_page_that_would_be_drawn_in_part_is_refused_with_the_cause(name):
    file, cause = FLAWED[name]
    with pytest.raises(BadRequestError, match=cause):
        drawn(file)


def test_chinese_text_is_drawn_or_its_font_is_named():
    try:
        outcome = ink(drawn(pdf(wide_text("合计"), font=cid_font()))) > 100
    except BadRequestError as error:
        outcome = "font 'SimSun' is not embedded" in str(error)
    assert outcome


def test_one_portfolio_does_not_condemn_the_next_document():
    with pytest.raises(BadRequestError, match="portfolio"):
        count_pages(BytesIO(FLAWED["portfolio"][0]))
    assert count_pages(BytesIO(numbered(3))) == 3


def test_a_picture_is_refused_by_its_size_before_it_is_decoded():
    file = picture_page(zlib.compress(RAW), b"/FlateDecode", size=(20_000, 20_000))
    with pytest.raises(
        BadRequestError, match=r"20,000 x 20,000 pixels, more than media\.max_image"
    ):
        drawn(file)


@pytest.mark.parametrize("size", [(7200, 7200), (9248, 6936), (14400, 30), (501, 500)])
@pytest.mark.parametrize("limit", ["max_page_pixels", "max_image_pixels"])
def test_a_page_over_the_limit_is_drawn_whole_and_smaller(size, limit):
    corner = b"%d %d %d %d re f" % (size[0] * 0.9, size[1] * 0.5, *size)
    image = Image.open(BytesIO(drawn(pdf(corner, size=size), **{limit: 1_000_000})))
    assert 950_000 < image.width * image.height <= 1_000_000
    assert image.height == pytest.approx(image.width * size[1] / size[0], abs=1)
    assert image.getpixel((image.width - 2, 2)) == (0, 0, 0) != image.getpixel((2, 2))


def test_a_page_at_the_limit_keeps_its_resolution():
    page = drawn(pdf(WORDS, size=(500, 500)), max_page_pixels=1_000_000)
    assert Image.open(BytesIO(page)).size == (1000, 1000)


def test_a_requests_document_is_a_pdf_a_tiff_or_an_image():
    limits = MediaConfig(page_dpi=72)
    assert request_page(numbered(3), 2, limits) == (drawn(numbered(3), 2, dpi=72), 3)
    assert request_page(b"junk\n" + numbered(3), 2, limits)[1] == 3
    assert request_page(document([NOISE.rotate(90), NOISE.copy()], "TIFF"), 2, limits) == (
        png(NOISE),
        2,
    )
    assert request_page(JPEG, 1, limits) == (JPEG, 1)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"name,sum", "not a PDF or an image"),
        (b"", "not a PDF or an image"),
        (FLAWED["picture: empty"][0], "^page 1: a picture"),
        (FLAWED["portfolio"][0], "^the document is a PDF portfolio"),
    ],
    ids=range(4),
)
def test_a_requests_document_is_refused_with_the_place_and_the_cause(file, cause):
    with pytest.raises(BadRequestError, match=cause):
        request_page(file, 1, MediaConfig())


def test_damage_is_found_on_its_own_page_of_a_nested_tree():
    pages = (ALTERED if number == 3 else STORED for number in range(1, 5))
    with pikepdf.open(BytesIO(pdf(*pages, keys=b"/Filter/FlateDecode"))) as nested:
        root = nested.Root.Pages
        inner = nested.make_indirect({"/Type": root.Type, "/Count": 2, "/Kids": [*root.Kids][:2]})
        root.Kids = [inner, *[*root.Kids][2:]]
        nested.save(file := BytesIO(), stream_decode_level=pikepdf.StreamDecodeLevel.none)
    assert all(ink(drawn(file.getvalue(), number)) for number in (1, 2, 4))
    with pytest.raises(BadRequestError, match="content is damaged"):
        drawn(file.getvalue(), 3)


def test_the_sizes_of_pages_are_known_without_drawing_them():
    limits = MediaConfig(page_dpi=100, max_page_pixels=500_000)
    with pikepdf.new() as pdf:
        for size in ((612, 792), (200.5, 100.25), (7200, 3600)):
            pdf.add_blank_page(page_size=size)
        pdf.pages[1].Rotate = 90
        pdf.save(file := BytesIO())
    tiff = document([Image.new("RGB", (30, 20)), Image.new("RGB", (7, 50))], "TIFF")
    for each, count in ((file.getvalue(), 3), (tiff, 2)):
        pages = [request_page(each, number + 1, limits)[0] for number in range(count)]
        assert page_sizes(each, limits) == tuple(Image.open(BytesIO(page)).size for page in pages)
