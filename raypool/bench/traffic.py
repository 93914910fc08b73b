"""Reads a user's own requests from a file in OpenAI's batch format, with optional arrival times."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from raypool.errors import ConfigError


class Line(BaseModel):
    """One request in the file."""

    model_config = ConfigDict(allow_inf_nan=False)

    body: dict[str, Any]
    url: Literal["/v1/chat/completions", "/v1/completions"] = "/v1/chat/completions"
    arrival_s: float | None = None
    """When the request arrives, on any clock. Only the differences between requests matter."""


class Traffic:
    """A file of requests to replay. Only their positions are kept in memory, not their bodies."""

    def __init__(self, file: Path) -> None:
        self._file, found = file, list[tuple[float | None, int, int]]()
        try:
            with file.open("rb") as lines:
                for number, text in enumerate(lines, 1):
                    if text.strip():
                        start = lines.tell() - len(text)
                        found.append((self._parse(text, number).arrival_s, number, start))
        except OSError as error:
            raise ConfigError(f"--replay: cannot read {file}: {error.strerror}") from None
        if not found:
            raise ConfigError(f"--replay: {file} has no requests")
        times = [time for time, *_ in found if time is not None]
        if times and (untimed := next((n for time, n, _ in found if time is None), None)):
            raise ConfigError(f"{file}: line {untimed} has no arrival_s, and other lines have")
        self.is_timed, self._began_s = bool(times), min(times, default=0)
        self._places = sorted(found) if times else found

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[tuple[int, Line]]:
        """Yield each request with its line number, in order of arrival. The first arrives at 0."""
        with self._file.open("rb") as lines:
            for time, number, start in self._places:
                lines.seek(start)
                line = self._parse(lines.readline(), number)
                line.arrival_s = None if time is None else time - self._began_s
                yield number, line

    def _parse(self, text: bytes, number: int) -> Line:
        try:
            return Line.model_validate_json(text.removeprefix(BOM_UTF8))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise ConfigError(f"{self._file}: line {number}: {cause}") from None
