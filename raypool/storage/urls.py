"""`file:` URLs, as people write them."""

from pathlib import Path
from urllib.parse import unquote, urlsplit


def path_of(file_url: str) -> str:
    """In `file://./a.png` and `file://media/a.png`, what stands for the host is a folder."""
    host, path = map(unquote, urlsplit(file_url)[1:3])
    return host + path if Path(host).is_dir() else path
