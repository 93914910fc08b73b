"""`Pool.render` and `Pool.generate`: a prompt that comes as chunks of tokens and media."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from raypool.encoders.vllm.processor.spans import (
    Place,
    by_modality,
    modalities_of,
    numbers_of,
    ranges_of,
)
from raypool.encoders.vllm.processor.tensors import joined
from raypool.errors import BadRequestError, about_item, suggestion
from raypool.frontend.vllm.prompts import Prompts
from raypool.media.chunks import TextChunk, parse_chunks
from raypool.protocol.engine import Generation
from raypool.protocol.media import Layouts, Part, PromptMedia
from raypool.results import Generated, Placeholder, Rendered, Sample, Trace
from raypool.vllm_compat.errors import translated

_REQUEST_FIELDS = ("cache_salt", "model", "priority")


class ChunkedPrompt:
    """Builds an engine's prompt from chunks, each of which is token ids or one item."""

    def __init__(self, prompts: Prompts, chunks: Any) -> None:
        self._prompts, self._chunks = prompts, parse_chunks(chunks)
        parts = [
            Part(c.source, None, c.modality) for c in self._chunks if not isinstance(c, TextChunk)
        ]
        prompts.check_count(parts)
        self.media = PromptMedia(parts)

    async def fill(self, images: Layouts) -> EngineInput:
        self._images = images
        return await self._prompts.off_loop(self._assemble, images)

    def _assemble(self, images: Layouts) -> EngineInput:
        spans, numbers = self._prompts.spans, numbers_of(modalities := modalities_of(images))
        token_ids: list[int] = []
        places: list[Place] = []
        for chunk in self._chunks:
            if isinstance(chunk, TextChunk):
                token_ids += chunk.tokens
                continue
            span = spans.tokens(images[index := len(places)][1], numbers[index])
            if chunk.expected_tokens not in (None, len(span)):
                cause = f"expected_tokens is {chunk.expected_tokens}, but its span has {len(span)}"
                raise about_item(index, BadRequestError(cause, param="chunks"), modalities)
            places.append(Place(len(token_ids), len(span)))
            token_ids += span
        self._prompts.check_tokens(token_ids)
        return spans.assemble(token_ids, images, places)

    def rendered(self, prompt: EngineInput, items: Sequence[Any]) -> Rendered:
        """The result of `Pool.render`. `items` are the processor's outputs, if there are any."""
        placeholders = [
            Placeholder(
                at.offset,
                at.length,
                [True] * at.length if at.is_embed is None else at.is_embed.tolist(),
            )
            for at in ranges_of(prompt)
        ]
        keys, model = [key for key, _ in self._images], self._prompts.model_config
        tensors = joined(by_modality(self._images, items), model) if items else {}
        return Rendered(prompt["prompt_token_ids"], placeholders, keys, tensors)


class Sampling:
    """The parameters of `Pool.generate`, checked as /inference/v1/generate checks them."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        known = (*SamplingParams.__struct_fields__, *_REQUEST_FIELDS)
        for name in params.keys() - known:
            raise BadRequestError(f"{name} is not a sampling parameter{suggestion(name, known)}")
        if params.get("prompt_logprob_token_ids"):
            raise BadRequestError("prompt_logprob_token_ids works only on /inference/v1/generate")
        sampling = {"logprobs": 0, "max_tokens": None, **params}
        body = {name: sampling.pop(name) for name in _REQUEST_FIELDS if name in sampling}
        with translated():
            self._request = GenerateRequest.model_validate(
                body | {"token_ids": [0], "sampling_params": sampling}
            )
        self._request.sampling_params.output_kind = RequestOutputKind.FINAL_ONLY

    @property
    def model(self) -> str | None:
        return self._request.model

    def generation(self, prompt: EngineInput, adapter: LoRARequest | None) -> Generation:
        request = self._request
        if request.cache_salt:
            prompt = prompt | {"cache_salt": request.cache_salt}
        options = {"priority": request.priority, "lora_request": adapter}
        return Generation(request.request_id, prompt, request.sampling_params, options)


def generated(prompt: EngineInput, final: RequestOutput, trace: Trace) -> Generated:
    prompt_ids, top = prompt["prompt_token_ids"], _plain(final.prompt_logprobs)
    samples = [*map(_sample, final.outputs)]
    return Generated(samples, prompt_ids, _chosen(top, prompt_ids), top, trace)


def _sample(output: CompletionOutput) -> Sample:
    token_ids, top = [*output.token_ids], _plain(output.logprobs)
    return Sample(token_ids, _chosen(top, token_ids), top, output.finish_reason)


def _plain(steps: Any) -> Any:
    if steps is None:
        return None
    return [{token: p.logprob for token, p in step.items()} if step else None for step in steps]


def _chosen(steps: Any, token_ids: list[int]) -> Any:
    if steps is None:
        return None
    return [step and step[token] for step, token in zip(steps, token_ids, strict=True)]
