"""What a file's name says of its kind."""

from pathlib import PurePosixPath

from raypool.protocol.media import Modality

IMAGE_SUFFIXES = (
    "jpg jpeg jpe jfif png webp gif avif heic heif tif tiff bmp jp2 ppm pgm safetensors"
)
IMAGES = {f".{end}" for end in IMAGE_SUFFIXES.split()}
_VIDEOS = {".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg"}
_SOUNDS = {".wav", ".mp3", ".flac", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff"}
OTHER_KINDS = {".pdf", *_VIDEOS, *_SOUNDS}


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower()).suffix


def modality_of(name: str) -> Modality:
    """By its suffix. A document's pages are images."""
    if (suffix := suffix_of(name)) in _VIDEOS:
        return "video"
    return "audio" if suffix in _SOUNDS else "image"


def is_pdf_name(name: str) -> bool:
    return suffix_of(name) == ".pdf"


def may_have_pages(name: str) -> bool:
    return suffix_of(name) in (".pdf", ".tif", ".tiff")
