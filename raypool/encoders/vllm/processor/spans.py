"""Places items in a prompt, whether their markers are expanded here or a client sends the spans."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import torch
from vllm.config import ModelConfig
from vllm.inputs import EngineInput, MultiModalInput, mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange

from raypool.encoders.placeholders import find_spans
from raypool.errors import BadRequestError, about_item
from raypool.protocol.media import Layout, Layouts, Modality
from raypool.results import ImageLayout

T = TypeVar("T")
_QWEN3_OMNI = "Qwen3OmniMoeThinkerForConditionalGeneration"


def by_modality(images: Layouts, values: Sequence[T]) -> dict[Modality, list[T]]:
    """Group one value per item by modality, as vLLM groups everything about a prompt's media."""
    groups: dict[Modality, list[T]] = {}
    for (_, layout), value in zip(images, values, strict=True):
        groups.setdefault(layout.modality, []).append(value)
    return groups


def ranges_of(prompt: EngineInput) -> list[PlaceholderRange]:
    """A prompt's spans, in order."""
    groups = prompt.get("mm_placeholders", {}).values()
    return sorted((span for group in groups for span in group), key=lambda span: span.offset)


def check_span_ends(prompt: EngineInput, model: ModelConfig) -> None:
    """Raise if the model needs a token of text after each span, and a span has none.

    Qwen3-Omni counts a position for that token, and a wrong count would crash the engine.
    """
    if model.architecture != _QWEN3_OMNI or not (spans := ranges_of(prompt)):
        return
    taken = {len(prompt["prompt_token_ids"]), *(span.offset for span in spans)}
    if any(span.offset + span.length in taken for span in spans):
        raise BadRequestError(
            "this model needs a token of text after each image or clip, such as its end marker"
        )


def modalities_of(images: Layouts) -> list[Modality]:
    return [layout.modality for _, layout in images]


def numbers_of(modalities: Sequence[Modality]) -> list[int]:
    """Each item's index among those of its modality."""
    counts = {modality: count() for modality in modalities}
    return [next(counts[modality]) for modality in modalities]


@dataclass(frozen=True)
class Place:
    """The claimed position of a span in a prompt. `Spans.assemble` checks the claim."""

    offset: int
    length: int
    mask: Sequence[bool] | None = None


class Spans(ABC):
    """Turns the layouts of one kind of backend into spans in a prompt."""

    @abstractmethod
    def expand(self, token_ids: list[int], images: Layouts) -> MultiModalInput:
        """Replace each item's marker with its span."""

    @abstractmethod
    def tokens(self, layout: Layout, index: int = 0) -> list[int]:
        """Return the tokens of an item's span.

        `index` counts the prompt's earlier items of this modality, as a few families number them.
        """

    @abstractmethod
    def mask(self, layout: Layout, tokens: list[int]) -> list[bool]:
        """Return, for each of these tokens, whether it would take an embedding."""

    @abstractmethod
    def metadata(self, layout: Layout) -> MultiModalKwargsItem:
        """Return what the language model reads of an item besides embeddings, such as its grid."""

    @abstractmethod
    def stored_metadata(self, layout: Layout) -> str:
        """Return the metadata as text, for storage. A pickled layout would run code when read."""

    def describe(self, layout: Layout) -> ImageLayout:
        tokens, grid = self.tokens(layout), self.metadata(layout).get(f"{layout.modality}_grid_thw")
        grid = None if grid is None else grid.data.tolist()
        return ImageLayout(
            layout.cost, tokens, self.mask(layout, tokens), grid, self.stored_metadata(layout)
        )

    def locate(
        self, token_ids: list[int], images: Layouts, earlier: Layouts = ()
    ) -> tuple[list[int], list[Place]]:
        """Return the expanded prompt and each item's place, whether it came with markers or spans.

        `earlier` has the items that precede `token_ids`, which count when items are numbered.
        """
        numbers = numbers_of(modalities_of([*earlier, *images]))[len(earlier) :]
        spans = [self.tokens(layout, n) for (_, layout), n in zip(images, numbers, strict=True)]
        if (offsets := find_spans(token_ids, spans)) is not None:
            places = [Place(offset, len(span)) for offset, span in zip(offsets, spans, strict=True)]
        else:
            prompt = self.expand(token_ids, images)
            token_ids = prompt["prompt_token_ids"]
            found = {modality: iter(group) for modality, group in prompt["mm_placeholders"].items()}
            ranges = (next(found[modality]) for modality in modalities_of(images))
            places = [Place(each.offset, each.length) for each in ranges]
        inside = {i for p in places for i in range(p.offset, p.offset + p.length)}
        for (_, layout), place, span in zip(images, places, spans, strict=True):
            image_token = span[self.mask(layout, span).index(True)]
            after = place.offset + place.length
            if after not in inside and token_ids[after : after + 1] == [image_token]:
                raise BadRequestError(
                    "token_ids must hold either each image's marker or its whole span, of "
                    f"{[*map(len, spans)]} tokens",
                    param="token_ids",
                )
        return token_ids, places

    def assemble(self, token_ids: list[int], images: Layouts, places: list[Place]) -> EngineInput:
        """Build an engine's input from a prompt that is already expanded."""
        if not images:
            return tokens_input(token_ids)
        ranges, numbers = [], numbers_of(modalities := modalities_of(images))
        for index, ((_, layout), place) in enumerate(zip(images, places, strict=True)):
            try:
                ranges.append(self._checked(token_ids, layout, place, numbers[index]))
            except BadRequestError as error:
                raise about_item(index, error, modalities) from None
        metadata = [self.metadata(layout) for _, layout in images]
        return mm_input(
            token_ids,
            MultiModalKwargsItems(by_modality(images, metadata)),
            by_modality(images, [key for key, _ in images]),
            by_modality(images, ranges),
        )

    def _checked(
        self, token_ids: list[int], layout: Layout, place: Place, number: int
    ) -> PlaceholderRange:
        # The mask must follow from the tokens: vLLM's prefix cache hashes them, and not the mask.
        mask = self.mask(layout, span := token_ids[place.offset : place.offset + place.length])
        given = mask if place.mask is None else [*place.mask]
        if sum(given) != layout.cost:
            cause = (
                f"it has {layout.cost} embedding tokens, but its span has places for {sum(given)}"
            )
        elif given != mask:
            cause = "its is_embed mask does not mark the image tokens of its span"
        elif layout.modality != "image" and span != self.tokens(layout, number):
            # An engine looks for a clip's frames in the span, so every token must match.
            cause = "its span is not the one that it renders to"
        else:
            return PlaceholderRange(
                place.offset, place.length, None if all(mask) else torch.tensor(mask)
            )
        raise BadRequestError(cause, param="features.mm_placeholders")
