"""Escapes media markers that a user typed, so that they stay plain text.

Stock vLLM takes `<image>` in a user's words for an image's marker, and moves the image there or
fails. A zero-width space inside the marker stops both the tokenizer and the processor matching it.
"""

import json
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

_BREAK = "\u200b"


class Markers:
    """A model's marker strings, which it escapes wherever they occur in a request."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = markers = [*markers]
        # Matches the empty string one character into each marker.
        inside = [f"(?<={re.escape(m[0])})(?={re.escape(m[1:])})" for m in markers if len(m) > 1]
        self._pattern = re.compile("|".join(inside) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Return a copy of JSON-like data in which no string contains a marker."""
        match value:
            case str() if any(marker in value for marker in self._markers):  # faster than the regex
                return self._pattern.sub(_BREAK, value)
            case list() | tuple():
                return [self.escape(item) for item in self._escape_across_parts(value)]
            case {"arguments": str(arguments)}:
                value = {**value, "arguments": self._escape_json(arguments)}
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def _escape_across_parts(self, parts: Iterable[Any]) -> Iterable[Any]:
        """Escape markers that straddle neighbouring text parts, which templates join."""
        for is_text, group in groupby(parts, _is_text_part):
            run = list(group)
            if not is_text or len(run) == 1:
                yield from run
                continue
            cuts = [m.start() for m in self._pattern.finditer("".join(p["text"] for p in run))]
            start = 0
            for part in run:
                text, end = part["text"], start + len(part["text"])
                inner = [cut - start for cut in cuts if start < cut <= end]
                pieces = (text[a:b] for a, b in zip([0, *inner], [*inner, None], strict=True))
                yield {**part, "text": _BREAK.join(pieces)}
                start = end

    def _escape_json(self, text: str) -> str:
        """Escape a tool call's arguments. vLLM decodes them, and JSON can spell `<` in two ways."""
        try:
            decoded = json.loads(text)
        except ValueError:
            return text
        escaped = self.escape(decoded)
        return text if escaped == decoded else json.dumps(escaped, ensure_ascii=False)


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
