"""The parts of vLLM's HTTP server that fit any FastAPI application."""

import copy
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import vllm
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse
from vllm.entrypoints.scale_out.token_in_token_out.protocol import RenderedGenerateResponse
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
from vllm.entrypoints.serve.utils.api_utils import create_json_response
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive

from raypool.vllm_ext.errors import checked, translated
from raypool.vllm_ext.openai.layer import OpenAILayer


def apply_vllm_options(app: FastAPI, layer: OpenAILayer, api_keys: Sequence[str]) -> None:
    """CORS, the user's middleware, and two small routes."""
    args = copy.copy(layer.state.args)
    args.api_key = [*api_keys]  # or vLLM would look for another in the environment
    app.root_path = args.root_path or ""
    init_entrypoints_middleware(args, app, ())

    @app.get("/version")
    async def version() -> Response:
        return to_response({"version": vllm.__version__}, layer)

    if args.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info")
        async def tokenizer_info() -> Response:
            info = await checked(layer.state.serving_tokenization.get_tokenizer_info())
            return to_response(info, layer)


def to_response(answer: Any, layer: OpenAILayer) -> Response:
    if isinstance(answer, Response):
        return answer
    if isinstance(answer, AsyncGenerator):
        events = with_sse_keep_alive(answer, layer.state.args.sse_keep_alive_interval)
        return StreamingResponse(events, media_type="text/event-stream")
    if isinstance(answer, RenderedGenerateResponse):
        return Response(b"".join(answer.parts), media_type="application/json")
    with translated():
        return create_json_response(answer)
