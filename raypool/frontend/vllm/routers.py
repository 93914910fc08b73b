"""The parts of vLLM's HTTP server that a pool uses: routes, middleware, logging and tracing."""

import copy
import logging
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from uvicorn.config import LOGGING_CONFIG
from vllm import envs
from vllm.entrypoints.anthropic import api_router as messages
from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.entrypoints.generate.base.serving import PRIORITY_HEADER as PRIORITY_HEADER
from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.responses import api_router as responses
from vllm.entrypoints.pooling.factories import register_pooling_api_routers
from vllm.entrypoints.rl.online import api_router as rl
from vllm.entrypoints.scale_out.derender import api_router as derender
from vllm.entrypoints.scale_out.render import api_router as render
from vllm.entrypoints.scale_out.token_in_token_out import api_router as tokens
from vllm.entrypoints.serve.dev.cache import api_router as resets
from vllm.entrypoints.serve.dev.rpc import api_router as rpc
from vllm.entrypoints.serve.dev.sleep import api_router as sleep
from vllm.entrypoints.serve.instrumentator import basic, offline_docs
from vllm.entrypoints.serve.lora import api_router as lora
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
from vllm.entrypoints.serve.sagemaker import api_router as sagemaker
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.logger import configure_logging_from_args
from vllm.tracing import init_tracer

from raypool.frontend.vllm.layer import OpenAILayer
from raypool.vllm_compat.errors import hide_pool_tracebacks
from raypool.vllm_compat.routes import Route, Switch, route_at

_ROUTERS = (chat, completions, responses, messages, tokens, render, derender, models, basic)
_DEV_ROUTERS = (resets, rl, rpc, sleep)


def is_dev_mode() -> bool:
    return envs.VLLM_SERVER_DEV_MODE


def configure_logging(layer: OpenAILayer) -> None:
    """Apply vLLM's logging flags. A `Pool` skips this, as it runs in its user's program."""
    configure_logging_from_args(layer.args)
    hide_pool_tracebacks()


def configure_tracing(layer: OpenAILayer) -> None:
    if endpoint := layer.args.otlp_traces_endpoint:
        init_tracer("raypool", endpoint)


def new_app(layer: OpenAILayer) -> FastAPI:
    """Create an app that has vLLM's handlers in its state and /docs, if enabled, but no routes."""
    args = layer.args
    pages: dict[str, Any] = {}
    if args.disable_fastapi_docs or args.enable_offline_docs:
        pages = {"docs_url": None, "redoc_url": None}
    schema = None if args.disable_fastapi_docs else "/openapi.json"
    app = FastAPI(title="raypool", root_path=args.root_path or "", openapi_url=schema, **pages)
    app.state = layer.state
    if schema:
        offline_docs.attach_router(app)
    return app


def access_log_options(layer: OpenAILayer) -> dict[str, Any]:
    """The options with which uvicorn writes the access log of `vllm serve` with the same flags."""
    return {
        "log_config": get_uvicorn_log_config(layer.args) or LOGGING_CONFIG,
        "log_level": layer.args.uvicorn_log_level,
        "access_log": not layer.args.disable_uvicorn_access_log,
    }


def vllm_routes(layer: OpenAILayer) -> list[APIRoute]:
    """The routes that `vllm serve` has with the same switches. The token routes need no switch."""
    gathered = FastAPI(openapi_url=None)
    gathered.state = layer.state
    for module in (*_ROUTERS, *_DEV_ROUTERS) if is_dev_mode() else _ROUTERS:
        gathered.include_router(module.router)
    tokenize.attach_router(gathered)
    register_pooling_api_routers(gathered, layer.tasks, layer.prompts.model_config)
    level = logging.root.level
    sagemaker.attach_router(gathered, layer.tasks, layer.prompts.model_config)
    lora.attach_router(gathered)  # after SageMaker's, which would add its own adapter routes
    logging.root.setLevel(level)  # SageMaker's library raises it, which would hide every warning
    switched_on = _switches(layer)

    def is_served(route: Route) -> bool:
        fits = not route.tasks or layer.task in route.tasks
        return fits and not (route.refusal or route.is_own) and switched_on[route.switch]

    found = (each for each in gathered.routes if isinstance(each, APIRoute))
    return [each for each in found if is_served(route_at(each.path))]


def _switches(layer: OpenAILayer) -> dict[Switch | None, bool]:
    args = layer.args
    return {
        None: True,
        Switch.DEV_MODE: is_dev_mode(),
        Switch.RUNTIME_LORA: envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING,
        Switch.SCALE_OUT: args.enable_scale_out,
        # Another backend lays out images in its own way, which vLLM's fingerprint does not cover.
        Switch.RENDER_FINGERPRINT: args.enable_scale_out
        and layer.info.resolved.uses_model_processor,
        Switch.TOKENIZER_INFO: args.enable_tokenizer_info_endpoint,
    }


def add_vllm_middleware(app: FastAPI, layer: OpenAILayer) -> None:
    """Add vLLM's CORS middleware, and any middleware that the user has configured."""
    args = copy.copy(layer.args)
    args.api_key = [""]  # raypool checks keys itself. With no value, vLLM would read VLLM_API_KEY.
    init_entrypoints_middleware(args, app, ())


def anthropic_error(status: int, message: str) -> dict[str, Any]:
    return {"type": "error", "error": {"type": translate_error_type(status), "message": message}}
