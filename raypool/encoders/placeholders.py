"""Expands markers for backends that do not use vLLM's processor, and finds spans in a prompt."""

from collections.abc import Collection, Iterable, Sequence

from raypool.errors import MarkerError, RaypoolError
from raypool.protocol.media import Layout

_SHORTEST_SPAN = 4
"""The fewest consecutive placeholders that count as a span. Qwen's smallest image has this many."""


def check_span(layout: Layout, image_token_id: int) -> None:
    if layout.tokens is not None and (count := layout.tokens.count(image_token_id)) != layout.cost:
        raise RaypoolError(
            f"the backend's `tokens` has image_token_id ({image_token_id}) {count} times, "
            f"for an image of cost {layout.cost}"
        )


def expand_markers(
    token_ids: Sequence[int], marker: Sequence[int], layouts: Sequence[Layout], image_token_id: int
) -> tuple[list[int], list[range]]:
    """Replace each marker with its item's span. Returns the new prompt and the spans' positions.

    Tokens outside the spans never take embeddings.
    """
    pieces = _split(list(token_ids), list(marker))
    if len(pieces) - 1 != len(layouts):
        raise MarkerError(
            f"the prompt has {len(pieces) - 1} image markers for {len(layouts)} images; the chat "
            "template may have no place for one",
            param="messages",
        )
    expanded, spans = pieces[0], []
    for layout, text in zip(layouts, pieces[1:], strict=True):
        check_span(layout, image_token_id)
        tokens = layout.tokens or (image_token_id,) * layout.cost
        spans.append(range(len(expanded), len(expanded) + len(tokens)))
        expanded += [*tokens, *text]
    return expanded, spans


def find_spans(token_ids: Sequence[int], spans: Sequence[Sequence[int]]) -> list[int] | None:
    """Return each span's offset, or `None` unless the prompt already holds them all, in order."""
    tokens, offsets, start = list(token_ids), [], 0
    for span in map(list, spans):
        if (offset := _find(tokens, span, start)) is None:
            return None
        offsets.append(offset)
        start = offset + len(span)
    return offsets


def find_empty_span(
    token_ids: Sequence[int],
    filled: Iterable[tuple[int, int]],
    placeholders: Iterable[int],
    frames: Collection[tuple[int, int]] = (),
) -> int | None:
    """The offset of a span of placeholder tokens that no item fills, if the prompt has one.

    `filled` has the offset and length of each item's span. A model may sample a placeholder, and a
    later prompt then holds it. So a run of placeholders counts as a span only if it is long enough,
    or stands inside one of `frames`. A frame is the pair of tokens that a chat template puts around
    an item.
    """
    tokens = [*token_ids, -1]
    for offset, length in filled:
        tokens[offset : offset + length] = [-1] * length
    for placeholder in placeholders:
        end = 0
        for _ in range(tokens.count(placeholder)):
            start = tokens.index(placeholder, end)
            end = start + 1
            if tokens[start - 1] != placeholder:
                first = start
            is_framed = (tokens[first - 1], tokens[end]) in frames
            if is_framed or end - first >= _SHORTEST_SPAN:
                return first
    return None


def _find(tokens: list[int], part: list[int], start: int) -> int | None:
    places = range(start, len(tokens) - len(part) + 1)
    return next(
        (i for i in places if tokens[i] == part[0] and tokens[i : i + len(part)] == part), None
    )


def _split(tokens: list[int], marker: list[int]) -> list[list[int]]:
    pieces, start = [], 0
    while (index := _find(tokens, marker, start)) is not None:
        pieces.append(tokens[start:index])
        start = index + len(marker)
    return [*pieces, tokens[start:]]
