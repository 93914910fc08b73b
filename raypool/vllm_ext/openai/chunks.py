"""`Pool.render` and `Pool.generate`: a prompt that comes as chunks of tokens and images."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.inputs import EngineInput
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from raypool.errors import BadRequestError, about_image, suggestion
from raypool.media.chunks import TextChunk, parse_chunks
from raypool.results import Generated, Placeholder, Rendered, Sample
from raypool.types import Generation, Layouts, Trace
from raypool.vllm_ext.openai.calls import Call
from raypool.vllm_ext.openai.client import Forward
from raypool.vllm_ext.openai.layer import OpenAILayer
from raypool.vllm_ext.openai.renderer import off_loop
from raypool.vllm_ext.processor.spans import Place
from raypool.vllm_ext.processor.tensors import joined

_REQUEST_FIELDS = ("cache_salt", "priority")


class ChunkedPrompt:
    def __init__(self, layer: OpenAILayer, chunks: Any) -> None:
        self._layer, self._chunks = layer, parse_chunks(chunks)
        self.sources = [c.source for c in self._chunks if not isinstance(c, TextChunk)]
        layer.check_count(len(self.sources))

    def assemble(self, images: Layouts) -> EngineInput:
        spans = self._layer.client.spans
        token_ids: list[int] = []
        places: list[Place] = []
        for chunk in self._chunks:
            if isinstance(chunk, TextChunk):
                token_ids += chunk.tokens
                continue
            span = spans.tokens(images[index := len(places)][1], index)
            if chunk.expected_tokens not in (None, len(span)):
                cause = f"expected_tokens is {chunk.expected_tokens}, but its span has {len(span)}"
                raise about_image(index, BadRequestError(cause, param="chunks"))
            places.append(Place(len(token_ids), len(span)))
            token_ids += span
        self._layer.check_tokens(token_ids)
        return spans.assemble(token_ids, images, places)

    def render(self, images: Layouts, items: Sequence[Any]) -> Rendered:
        prompt = self.assemble(images)
        placeholders = [
            Placeholder(
                at.offset,
                at.length,
                [True] * at.length if at.is_embed is None else at.is_embed.tolist(),
            )
            for at in prompt.get("mm_placeholders", {}).get("image", ())
        ]
        tensors = joined(items, self._layer.client.model_config) if items else {}
        return Rendered(prompt["prompt_token_ids"], placeholders, [k for k, _ in images], tensors)


class Sampling(Call):
    def __init__(
        self, layer: OpenAILayer, chunks: Any, params: Mapping[str, Any], trace: Trace
    ) -> None:
        super().__init__(layer)
        self._chunks, self._trace = ChunkedPrompt(layer, chunks), trace
        self.sources = self._chunks.sources
        known = (*SamplingParams.__struct_fields__, *_REQUEST_FIELDS)
        for name in params.keys() - known:
            raise BadRequestError(f"{name} is no sampling parameter{suggestion(name, known)}")
        if params.get("prompt_logprob_token_ids"):
            raise BadRequestError("prompt_logprob_token_ids works only on /inference/v1/generate")
        sampling = {"logprobs": 0, "max_tokens": None, **params}
        body = {name: sampling.pop(name) for name in _REQUEST_FIELDS if name in sampling}
        body |= {"token_ids": [0], "sampling_params": sampling}
        self._request = layer.parse(GenerateRequest, body)
        self._request.sampling_params.output_kind = RequestOutputKind.FINAL_ONLY

    async def render(self, images: Layouts) -> None:
        self._prompt = await off_loop(self._layer.client.renderer, self._chunks.assemble, images)
        if self._request.cache_salt:
            self._prompt["cache_salt"] = self._request.cache_salt
        self._layer.admit(self._prompt, images)

    async def respond(self, forward: Forward) -> Generated:
        request, width = self._request, self._layer.info.encoder.width
        options = {"priority": request.priority}
        outputs = forward(
            Generation(request.request_id, self._prompt, request.sampling_params, options, width)
        )
        async with aclosing(outputs):
            *_, final = [output async for output in outputs]
        prompt_ids, top = self._prompt["prompt_token_ids"], _plain(final.prompt_logprobs)
        samples = [*map(_sample, final.outputs)]
        return Generated(samples, prompt_ids, _chosen(top, prompt_ids), top, self._trace)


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
