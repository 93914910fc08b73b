"""Finds what PDFium would silently leave out of a PDF, and refuses the PDF with the cause.

PDFium reports success for a page whose fonts it lacks or whose pictures are broken, and for a
placeholder page that asks the reader to open the file in another viewer. Call these functions while
holding the PDFium lock of `pages.py`.
"""

import ctypes
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from io import BytesIO
from typing import IO, Any

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

from raypool.errors import BadRequestError

_BLOCK_BYTES = 4096
_MAX_FORM_DEPTH = 64
_DYNAMIC_XFA = re.compile(rb"<dynamicRender\s*>\s*required")
_UNPAINTED = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_BLANK_CATEGORIES = ("Zs", "Zl", "Zp", "Cc", "Cf")
_LOW_DEPTHS = (1, 2, 3, 4, 6, 8)
"""The bit depths that PDFium widens as it reads a picture, and so never reports."""


@contextmanager
def opened_pdf(file: IO[bytes]) -> Iterator[pdfium.PdfDocument]:
    """Open a PDF. Refuse it if it is cut short, or if its pages are only placeholders."""
    unsupported: set[int] = set()
    _feature_reports().handlers[__name__] = unsupported.add
    with closing(pdfium.PdfDocument(file)) as pdf:
        if raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in unsupported:
            raise BadRequestError(
                "the document is a PDF portfolio, whose page is only a cover; "
                "extract the files in it, and send those"
            )
        if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL or any(map(_DYNAMIC_XFA.search, _xfa(pdf))):
            raise BadRequestError(
                "the document is a dynamic XFA form, whose pages are only a stand-in; "
                "print it to a plain PDF"
            )
        if not raw.FPDF_DocumentHasValidCrossReferenceTable(pdf) and not _has_end(file):
            raise BadRequestError("the document is damaged: its end is missing")
        yield pdf


def check_picture_sizes(page: pdfium.PdfPage, max_pixels: int) -> None:
    """Refuse a page that has too large a picture.

    PDFium decodes a picture at full size, however small the picture is drawn.
    """
    for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], _MAX_FORM_DEPTH):
        width, height = picture.get_px_size()
        if width * height > max_pixels:
            limit = f"media.max_image_pixels ({max_pixels:,})"
            raise BadRequestError(f"a picture has {width:,} x {height:,} pixels, more than {limit}")


def check_drawn(pdf: pdfium.PdfDocument, index: int) -> None:
    """Refuse a page that PDFium did not draw completely. This alters the page, so draw it first."""
    with closing(pdf[index]) as page:
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # so that fields and stamps are checked
    with closing(pdf[index]) as page:
        objects = [*page.get_objects(max_depth=_MAX_FORM_DEPTH)]
        if not all(_is_whole(each) for each in objects if each.type == raw.FPDF_PAGEOBJ_IMAGE):
            raise BadRequestError("a picture on it is damaged")
        texts = (each for each in objects if each.type == raw.FPDF_PAGEOBJ_TEXT)
        if substituted := [*filter(_has_substitute_font, texts)]:
            for each in substituted:
                _widen(each)
            with closing(page.get_textpage()) as text:
                _check_glyphs(text)


@cache
def _feature_reports() -> pdfium.PdfUnspHandler:
    """The handler to which PDFium reports unsupported features.

    A process may have only one, and the program that runs a batch job may have set it up already.
    """
    if pdfium.PdfUnspHandler.SINGLETON is None:
        pdfium.PdfUnspHandler().setup(add_default=False)
    return pdfium.PdfUnspHandler.SINGLETON


def _xfa(pdf: pdfium.PdfDocument) -> Iterator[bytes]:
    for index in range(raw.FPDF_GetXFAPacketCount(pdf)):
        raw.FPDF_GetXFAPacketContent(pdf, index, None, 0, size := ctypes.c_ulong())
        packet = ctypes.create_string_buffer(size.value)
        raw.FPDF_GetXFAPacketContent(pdf, index, packet, size.value, size)
        yield packet.raw


def _has_end(file: IO[bytes]) -> bool:
    """Whether an end marker follows the file's last object. Padding may follow the marker."""
    for end in range(file.seek(0, os.SEEK_END), 0, -_BLOCK_BYTES):
        file.seek(max(0, end - _BLOCK_BYTES))
        block = file.read(_BLOCK_BYTES + len(b"endobj"))
        if (marker := block.rfind(b"%%EOF")) != (last_object := block.rfind(b"endobj")):
            return marker > last_object
    return False


def _is_whole(picture: pdfium.PdfImage) -> bool:
    about = picture.get_metadata()
    if not about.bits_per_pixel:  # its decoder did not start
        return False
    match picture.get_filters(skip_simple=True):
        case []:
            return _has_every_row(picture, about)
        case ["DCTDecode" | "DCT"]:
            return _is_whole_jpeg(bytes(picture.get_data(decode_simple=True)))
    return _last_row(picture) is not None


def _has_every_row(picture: pdfium.PdfImage, about: Any) -> bool:
    nbytes = raw.FPDFImageObj_GetImageDataDecoded(picture, None, 0)

    def row_bytes(bits: int) -> int:
        return math.ceil(about.width * bits / 8)

    def has_depth(bits: int) -> bool:
        return 0 <= nbytes - row_bytes(bits) * about.height <= len(b"\r\n")

    # Some writers leave the last row short.
    if nbytes > row_bytes(min(24, about.bits_per_pixel)) * (about.height - 1):
        return True
    if about.bits_per_pixel != 24:
        return any(map(has_depth, _LOW_DEPTHS))
    # 4-bit colour and 16-bit grey have as few bytes as a picture that is cut short. The last row
    # tells them apart, because the missing rows of a cut picture are blank.
    return (has_depth(12) or has_depth(16)) and len(set(_last_row(picture) or b"")) > 1


def _last_row(picture: pdfium.PdfImage) -> bytes | None:
    """The picture's last row of pixels, or `None` if the picture does not decode."""
    try:
        with closing(picture.get_bitmap()) as bitmap:
            return bitmap.to_numpy()[-1].tobytes()
    except pdfium.PdfiumError:
        return None


def _is_whole_jpeg(file: bytes) -> bool:
    end_of_image, start_of_scan = b"\xff\xd9", b"\xff\xda"
    if file.rfind(end_of_image) > file.rfind(start_of_scan):
        return True
    # The end marker may be all that is missing. The padding is there because the decoder reads a
    # few bytes ahead.
    try:
        image = Image.open(BytesIO(file + bytes(16)), formats=["JPEG"])
        image.draft(None, (1, 1))
        image.load()
    except OSError:
        return False
    return True


def _has_substitute_font(text: Any) -> bool:
    """Whether this text is painted in one of the host's fonts, because its own is not embedded."""
    font = raw.FPDFTextObj_GetFont(text)
    if raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFTextObj_GetTextRenderMode(text) in _UNPAINTED:
        return False
    raw.FPDFFont_GetFontData(font, None, 0, size := ctypes.c_size_t())
    return size.value > 0  # a Type 3 font has no data, as the page itself draws its glyphs


def _widen(text: pdfium.PdfTextObj) -> None:
    """Give the text an outline, so that it has a width.

    PDFium lists no characters for a text object without width, such as one missing glyph alone.
    """
    raw.FPDFTextObj_SetTextRenderMode(text, raw.FPDF_TEXTRENDERMODE_STROKE)
    raw.FPDFPageObj_SetStrokeWidth(text, 1)
    text.transform(pdfium.PdfMatrix())  # makes PDFium measure the text again


def _check_glyphs(text: pdfium.PdfTextPage) -> None:
    seen: set[tuple[int | None, int]] = set()
    for index in range(text.count_chars()):
        if not (owner := raw.FPDFText_GetTextObject(text, index)):
            continue
        code = raw.FPDFText_GetUnicode(text, index)
        name = ctypes.cast(owner, ctypes.c_void_p).value, code
        if name in seen:
            continue
        seen.add(name)
        if unicodedata.category(chr(code)) in _BLANK_CATEGORIES or not _has_substitute_font(owner):
            continue
        font = pdfium.PdfFont(raw.FPDFTextObj_GetFont(owner))
        # A code with no Unicode mapping picks whichever glyph has that number in the substitute
        # font.
        if raw.FPDFText_HasUnicodeMapError(text, index) or not _has_glyph(text, index, font, code):
            raise BadRequestError(
                f"its font {font.get_base_name()!r} is not embedded, and no font on this host can "
                "stand in for it; embed the font, or install it on the pool's nodes"
            )


def _has_glyph(text: pdfium.PdfTextPage, index: int, font: pdfium.PdfFont, code: int) -> bool:
    if raw.FPDFFont_GetGlyphPath(font, code, 1):
        return True
    # PDFium cannot look up every character that it draws, such as a part of a ligature. So check
    # the character's box, which for a missing glyph is only a line. That test works only if the
    # text is parallel to an edge of the page.
    left, bottom, right, top = text.get_charbox(index)
    is_upright = abs(math.sin(2 * raw.FPDFText_GetCharAngle(text, index))) < 0.01
    return is_upright and min(right - left, top - bottom) > 0.05
