"""Turns the pages of a PDF or a TIFF into images. Only the page that is asked for is read."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from io import BytesIO
from itertools import islice
from math import ceil, sqrt
from pathlib import Path
from typing import IO

import pypdfium2 as pdfium
from PIL import Image, TiffImagePlugin
from pypdfium2 import raw

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.media.decode import as_shown, is_image, is_pdf
from raypool.media.pdf_checks import check_drawn, check_picture_sizes, opened_pdf
from raypool.media.pdf_streams import check_streams, opened_for_checks
from raypool.media.samples import png
from raypool.media.tiff import is_tiff, page_indices

_POINTS_PER_INCH = 72
_PAGES_PER_OPENING = 256
_pdfium = threading.Lock()
"""PDFium may be used by only one thread at a time, even on different files."""


def count_pages(file: IO[bytes]) -> int:
    with _opened(file) as document:
        return sum(1 for _ in _pages(document, file))


def page_image(file: IO[bytes], number: int | None, dpi: int, limits: MediaConfig) -> bytes:
    """Return one page as a PNG. `number` counts from 1, and `None` means the document's only page.

    `dpi` applies only to a PDF: a TIFF's page keeps its size. Unless the file is on a disk, Pillow
    reads the whole of a compressed TIFF.
    """
    with _opened(file) as document:
        if isinstance(document, Image.Image):
            document.seek(_index_of([*islice(page_indices(file), number or None)], number))
            _check_size(*document.size, limits.max_image_pixels)
            document.load()
            image = as_shown(document).copy()
        else:
            image = _rendered(
                document, index := _index_of(range(len(document)), number), dpi, limits
            )
            with ExitStack() as stack:
                if (checked := opened_for_checks(file, stack)) is not None:
                    check_streams(checked, index)
    return png(image)


def stored_page(document: Path | bytes, number: int | None, dpi: int, limits: MediaConfig) -> bytes:
    """Like `page_image`, but with arguments that can be pickled for another process."""
    with document.open("rb") if isinstance(document, Path) else BytesIO(document) as file:
        if isinstance(document, Path) and not is_tiff(file.read(4)):
            return png(_book.page(document, number, dpi, limits))
        file.seek(0)
        return page_image(file, number, dpi, limits)


class _Book:
    """Keeps the last PDF open between its pages, as opening one takes time for all its pages."""

    def __init__(self) -> None:
        self._stack, self._version = ExitStack(), (0, 0, 0, 0)
        self._drawn: set[int | None] = set()

    def page(self, path: Path, number: int | None, dpi: int, limits: MediaConfig) -> Image.Image:
        status = path.stat()
        version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        with _explained(), _pdfium:
            # Drawing alters a page, and the libraries keep all that they have read.
            is_stale = number in self._drawn or len(self._drawn) == _PAGES_PER_OPENING
            if is_stale or version != self._version:
                self._open(path)
                self._version = version
            self._drawn.add(number)
            index = _index_of(range(len(self._pdf)), number)
            image = _rendered(self._pdf, index, dpi, limits)
            if self._checked is not None:
                check_streams(self._checked, index)
        return image

    def _open(self, path: Path) -> None:
        self._stack.close()
        self._version, self._drawn, enter = (0, 0, 0, 0), set(), self._stack.enter_context
        self._pdf = enter(opened_pdf(enter(path.open("rb"))))
        self._checked = opened_for_checks(enter(path.open("rb")), self._stack)


_book = _Book()


def _index_of(pages: Sequence[int], number: int | None) -> int:
    if number is None and len(pages) > 1:
        cause = "name one, as in FILE#page=1, or give the file or its folder as --input"
        raise BadRequestError(f"the document has {len(pages):,} pages; {cause}")
    if not 1 <= (number := 1 if number is None else number) <= len(pages):
        raise BadRequestError(f"the document has {len(pages):,} pages, and no page {number}")
    return pages[number - 1]


def request_page(file: bytes, number: int, limits: MediaConfig) -> tuple[bytes, int]:
    """One page of a request's document as an image file, and how many pages the document has.

    An image is a document of one page.
    """
    if not is_pdf(file) and not is_tiff(file):
        if not is_image(file):
            cause = "send text as a text part, and convert other documents to PDF"
            raise BadRequestError(f"not a PDF or an image; it begins {file[:16]!r}; {cause}")
        _index_of([0], number)
        return file, 1
    count = count_pages(BytesIO(file))
    try:
        return page_image(BytesIO(file), number, limits.page_dpi, limits), count
    except BadRequestError as error:
        raise BadRequestError(f"page {number}: {error}") from None


def page_sizes(file: bytes, limits: MediaConfig) -> tuple[tuple[int, int], ...]:
    """Each page's width and height in pixels, as `request_page` would draw it. Nothing is drawn."""
    sizes = []
    with _opened(stream := BytesIO(file)) as document:
        for index in [*_pages(document, stream)]:
            if isinstance(document, Image.Image):
                document.seek(index)
                sizes.append(document.size)
            else:
                width, height = document.get_page_size(index)
                scale = _scale((width, height), limits.page_dpi, limits.page_pixels)
                sizes.append((ceil(width * scale), ceil(height * scale)))
    return tuple(sizes)


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[pdfium.PdfDocument | Image.Image]:
    start = file.read(1024)
    file.seek(0)
    with _explained():
        if is_tiff(start):
            yield TiffImagePlugin.TiffImageFile(file)
        else:
            with _pdfium, opened_pdf(file) as document:
                yield document


@contextmanager
def _explained() -> Iterator[None]:
    """Turn the libraries' errors into ones that say what is wrong with the document."""
    try:
        yield
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        cause = "is encrypted, and needs a password" if is_locked else f"is damaged: {error}"
        raise BadRequestError(f"the document {cause}") from None
    except BadRequestError:
        raise
    # Pillow raises many kinds of exception for a damaged file.
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # a failure of the disk or the bucket
            raise
        raise BadRequestError(f"the document is damaged: {error}") from error


def _pages(document: pdfium.PdfDocument | Image.Image, file: IO[bytes]) -> Iterator[int]:
    """The indices of the document's pages. In a TIFF, not every frame is a page."""
    return page_indices(file) if isinstance(document, Image.Image) else iter(range(len(document)))


def _rendered(pdf: pdfium.PdfDocument, index: int, dpi: int, limits: MediaConfig) -> Image.Image:
    _init_fields(pdf, index)
    with closing(pdf[index]) as page:
        check_picture_sizes(page, limits.max_image_pixels)
        scale = _scale(page.get_size(), dpi, limits.page_pixels)
        with closing(page.render(scale)) as bitmap:
            image = bitmap.to_pil().convert("RGB")  # a copy, which outlives the bitmap
    check_drawn(pdf, index)
    return image


def _scale(size: tuple[float, float], dpi: int, max_pixels: int) -> float:
    """The scale in pixels per point. It is lowered for a page that would exceed `max_pixels`."""
    width, height = size
    scale = dpi / _POINTS_PER_INCH
    if ceil(width * scale) * ceil(height * scale) <= max_pixels:
        return scale
    # Each side is rounded up, so this solves (width * scale + 1) * (height * scale + 1) = limit.
    sides, area = width + height, width * height
    return (sqrt(sides**2 + 4 * area * (max_pixels - 1)) - sides) / (2 * area)


def _init_fields(pdf: pdfium.PdfDocument, index: int) -> None:
    """Make PDFium draw the text that was typed into form fields.

    pypdfium2's `init_forms` is not enough. It does nothing for a page that was split from a form,
    because such a page has fields but no form.
    """
    if pdf.formenv is None:
        config = raw.FPDF_FORMFILLINFO(version=2)
        pdf.formenv = pdfium.PdfFormEnv(raw.FPDFDOC_InitFormFillEnvironment(pdf, config), config)
    with closing(pdf[index]) as page:
        if any(_is_stray_field(page, n) for n in range(raw.FPDFPage_GetAnnotCount(page))):
            page.flatten()


def _is_stray_field(page: pdfium.PdfPage, index: int) -> bool:
    """Whether this annotation is a field that lost its name or type along with its form."""
    annotation = raw.FPDFPage_GetAnnot(page, index)
    is_field = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET
    is_stray = is_field and raw.FPDFAnnot_GetFormFieldType(page.formenv, annotation) < 0
    raw.FPDFPage_CloseAnnot(annotation)
    return is_stray


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        limit = f"media.max_image_pixels ({max_pixels:,})"
        raise BadRequestError(f"the page has {width:,} x {height:,} pixels, more than {limit}")
