"""Checks the compressed streams of a PDF's page against their checksums.

PDFium draws as much of a damaged stream as it can read, and reports nothing. It does not hand out
a page's streams either, so qpdf reads them.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any

import pikepdf
from pikepdf import Array, Dictionary, Name, Stream

from raypool.errors import BadRequestError

_DEFLATED = (Name.FlateDecode, Name.Fl)
_DRAWN_NAME = re.compile(rb"(/[^\s/()<>\[\]{}%]+)\s+(?:Do|scn|SCN)\b")
_MASKS = ("/SMask", "/Mask")
_UNFOLLOWED = pikepdf.PdfError, LookupError, AttributeError, TypeError
"""The errors for a structure that qpdf cannot follow. They are ignored, because PDFium repairs some
such files."""
_HEADER_BYTES, _CHECKSUM_BYTES, _BLOCK_BYTES = 2, 4, 1 << 14
_FLUSH = b"\0\0\xff\xff"
"""Some writers end a stream with this marker, and never close it."""
_MAX_INFLATED_BYTES = 1_000_000_000
"""PDFium drops the rest of a longer stream."""
_MAX_TREE_DEPTH = 64


def opened_for_checks(file: IO[bytes], stack: ExitStack) -> pikepdf.Pdf | None:
    with suppress(*_UNFOLLOWED):
        return stack.enter_context(pikepdf.open(file, inherit_page_attributes=False))
    return None


def check_streams(pdf: pikepdf.Pdf, index: int) -> None:
    """Refuse a page if its content, or a form, pattern or picture that it draws, is damaged."""
    with suppress(*_UNFOLLOWED):
        page, resources = _find_page(pdf, index)
        unchecked = [(content, resources) for content in _listed(page.get("/Contents"))]
        checked = set()
        while unchecked:
            stream, resources = unchecked.pop()
            if not isinstance(stream, Stream) or stream.objgen in checked:
                continue
            checked.add(stream.objgen)
            with suppress(*_UNFOLLOWED):
                is_picture = stream.get("/Subtype") == Name.Image
                if not _is_whole(pdf, stream):
                    subject = "a picture on it" if is_picture else "its content"
                    raise BadRequestError(f"{subject} is damaged")
                resources = stream.get("/Resources", resources)
                used = map(stream.get, _MASKS) if is_picture else _drawn_by(stream, resources)
                unchecked.extend((each, resources) for each in used)


def _find_page(pdf: pikepdf.Pdf, index: int) -> tuple[Any, Any]:
    """The page and its resources. `pdf.pages` would read every page to find one."""
    node, resources = pdf.Root.Pages, Dictionary()
    for _ in range(_MAX_TREE_DEPTH):
        resources = node.get("/Resources", resources)
        if "/Kids" not in node:
            return node, resources
        if len(node.Kids) == node.Count:
            node, index = node.Kids[index], 0
            continue
        for kid in node.Kids:
            if index < (count := int(kid.get("/Count", 1))):
                node = kid
                break
            index -= count
    raise IndexError(index)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [*value] if isinstance(value, Array) else [value]


def _drawn_by(content: Stream, resources: Any) -> Iterator[Any]:
    """The objects that a content stream draws. Its resources may also list those of other pages."""
    if tables := [resources[kind] for kind in ("/XObject", "/Pattern") if kind in resources]:
        for name in {*_DRAWN_NAME.findall(content.read_bytes())}:
            with suppress(*_UNFOLLOWED):  # the text on a page may look like a name
                yield from [table.get(pikepdf.Object.parse(name)) for table in tables]


def _is_whole(pdf: pikepdf.Pdf, stream: Stream) -> bool:
    filters = _listed(stream.get("/Filter"))
    for position, name in enumerate(filters):
        if name in _DEFLATED:
            data = stream.read_raw_bytes()
            if position:  # the compressed data is wrapped in a text encoding, such as ASCII85
                data = Stream(pdf, data, Filter=Array(filters[:position])).read_bytes()
            return _inflates(data)
    return True


def _inflates(data: bytes) -> bool:
    """Whether compressed data inflates to its end, and matches its checksum if it has one."""
    if not data.strip():
        return True
    inflater, checksum, size = zlib.decompressobj(-zlib.MAX_WBITS), zlib.adler32(b""), 0
    try:
        zlib.decompressobj().decompress(data[:_HEADER_BYTES])
        for at in range(_HEADER_BYTES, len(data), _BLOCK_BYTES):
            block = inflater.decompress(data[at : at + _BLOCK_BYTES])
            checksum, size = zlib.adler32(block, checksum), size + len(block)
            if size > _MAX_INFLATED_BYTES:
                return False
    except zlib.error:
        return False
    if not inflater.eof:
        return data.rstrip().endswith(_FLUSH)
    # Some writers omit the checksum, leave it at zero, cut it short, or reverse its bytes.
    stated, found = inflater.unused_data[:_CHECKSUM_BYTES], checksum.to_bytes(_CHECKSUM_BYTES)
    return not any(stated) or stated == found[::-1] or found.startswith(stated.rstrip(b"\r\n"))
