"""`file:` URLs, as people write them."""

from pathlib import Path
from urllib.parse import unquote, urlsplit


def path_of(file_url: str, base: str = ".") -> str:
    """In `file://./a.png` and `file://media/a.png`, the "host" is a folder in `base`."""
    host, path = map(unquote, urlsplit(file_url)[1:3])
    return host + path if Path(base, host).is_dir() else path
