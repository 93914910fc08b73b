"""Makes a row of each page of the PDFs and TIFFs among a job's files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raypool.batch.inputs import UNCOUNTED, ImageFile
from raypool.batch.suffixes import is_pdf_name, may_have_pages
from raypool.errors import BadRequestError
from raypool.media.pages import count_pages
from raypool.media.tiff import is_tiff
from raypool.storage.files import Location, retried


def with_pages(folder: Location, files: Sequence[ImageFile]) -> list[ImageFile]:
    """A TIFF of one page stays an image. A file that does not open has one row, for its error."""

    def pages(file: ImageFile) -> list[ImageFile]:
        def count() -> int:
            with (at := file.within(folder)).system.open_input_file(at.path) as opened:
                is_document = is_pdf_name(file.name) or is_tiff(opened.read(4))
                opened.seek(0)
                return count_pages(opened) if is_document else 1

        try:
            found = retried(count)
        except (BadRequestError, OSError, ValueError):
            return [file._replace(page=UNCOUNTED)]
        if found < 2 - is_pdf_name(file.name):
            return [file]
        return [file._replace(page=number) for number in range(1, found + 1)]

    with ThreadPoolExecutor(16) as threads:
        documents = [file for file in files if may_have_pages(file.name)]
        found = dict(zip(documents, threads.map(pages, documents), strict=True))
    return [page for file in files for page in found.get(file, [file])]
