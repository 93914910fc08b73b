"""Every route of `vllm serve`, and what a pool does with it. docs/migrating.md lists them."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

INVOCATIONS = "/invocations"
DECISIONS = "/v1/systemone"
"""vLLM's /invocations takes this route's requests too."""
ONE_LABEL = "a classifier can score only if it has exactly one label"
GENERATE_TASKS = ("generate",)
EMBED_TASKS = ("embed", "token_embed")
CLASSIFY_TASKS = ("classify", "token_classify")
SCORE_TASKS = (*EMBED_TASKS, "classify")


class Switch(Enum):
    """What turns a route on. The value is the advice that a client gets while the route is off."""

    DEV_MODE = "start the server with VLLM_SERVER_DEV_MODE=1"
    RUNTIME_LORA = "start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    SCALE_OUT = "start the server with --enable-scale-out"
    RENDER_FINGERPRINT = "it needs --enable-scale-out, and the encoder backend `vllm`"
    TOKENIZER_INFO = "start the server with --enable-tokenizer-info-endpoint"


@dataclass(frozen=True)
class Route:
    """How a pool treats one route. By default, vLLM's own handler serves it."""

    refusal: str | None = None
    """Why a pool does not serve the route. A client gets this in a 404."""
    switch: Switch | None = None
    tasks: tuple[str, ...] = ()
    """The tasks of the models that have this route, if not all models have it."""
    is_own: bool = False
    """Whether raypool has its own handler, as vLLM's answers for only one engine or process."""
    body: Literal["by schema", "json", "any type", "optional"] = "by schema"
    """What kind of body the route takes.

    "by schema" means JSON if the handler has a schema for the body. Some handlers read the body
    themselves: "json" requires JSON, and "any type" accepts any Content-Type. An "optional" body
    may be absent.
    """
    needs_no_tower: bool = False
    """Whether the route only turns a prompt into tokens, so that its media are never encoded."""
    takes_anthropic_blocks: bool = False
    has_anthropic_errors: bool = False


_SERVED = Route()
_OWN = Route(is_own=True)
_TOKENS_ONLY = Route(needs_no_tower=True)
_GENERATES = Route(tasks=GENERATE_TASKS)
_RENDERS = Route(tasks=GENERATE_TASKS, needs_no_tower=True)
_SCORES = Route(tasks=SCORE_TASKS)
_DEV = Route(switch=Switch.DEV_MODE)
_OWN_DEV = Route(switch=Switch.DEV_MODE, is_own=True)
_USE_CHAT = Route(refusal="use /v1/chat/completions")
_NO_TRANSCRIPTION = Route(refusal="send the audio to /v1/chat/completions")
_USE_STATUS = Route(refusal="use /health, /metrics and /v1/pool")
_ONE_ENGINE = Route(refusal="it controls one vLLM engine, and a pool has many")

ROUTES = {
    # Generation
    "/v1/chat/completions": _GENERATES,
    "/v1/chat/completions/batch": _GENERATES,
    "/v1/completions": _GENERATES,
    "/v1/responses": _GENERATES,
    "/v1/responses/{response_id}": _GENERATES,
    "/v1/responses/{response_id}/cancel": _GENERATES,
    "/v1/messages": Route(
        tasks=GENERATE_TASKS, takes_anthropic_blocks=True, has_anthropic_errors=True
    ),
    INVOCATIONS: Route(body="json"),
    # Pooling
    "/v1/embeddings": Route(tasks=EMBED_TASKS),
    "/v2/embed": Route(tasks=("embed",)),
    "/pooling": Route(tasks=(*EMBED_TASKS, *CLASSIFY_TASKS)),
    "/classify": Route(tasks=("classify",)),
    "/score": _SCORES,
    "/v1/score": _SCORES,
    "/rerank": _SCORES,
    "/v1/rerank": _SCORES,
    "/v2/rerank": _SCORES,
    # Tokens
    "/tokenize": _TOKENS_ONLY,
    "/detokenize": _SERVED,
    "/tokenizer_info": Route(switch=Switch.TOKENIZER_INFO),
    "/v1/chat/completions/render": _RENDERS,
    "/v1/completions/render": _RENDERS,
    "/v1/responses/render": _RENDERS,
    "/v1/messages/render": Route(
        tasks=GENERATE_TASKS, needs_no_tower=True, takes_anthropic_blocks=True
    ),
    "/v1/messages/count_tokens": Route(
        tasks=GENERATE_TASKS,
        needs_no_tower=True,
        takes_anthropic_blocks=True,
        has_anthropic_errors=True,
    ),
    "/v1/chat/completions/derender": _GENERATES,
    "/v1/completions/derender": _GENERATES,
    "/inference/v1/generate": _GENERATES,
    "/inference/v1/abort_requests": Route(
        switch=Switch.SCALE_OUT, tasks=GENERATE_TASKS, body="any type"
    ),
    "/inference/v1/render_fingerprint": Route(
        switch=Switch.RENDER_FINGERPRINT, tasks=GENERATE_TASKS
    ),
    # Status
    "/v1/models": _SERVED,
    "/version": _SERVED,
    "/docs": _SERVED,
    "/health": _OWN,
    "/ping": _OWN,
    "/load": _OWN,
    # Trainers
    "/v1/load_lora_adapter": Route(switch=Switch.RUNTIME_LORA),
    "/v1/unload_lora_adapter": Route(switch=Switch.RUNTIME_LORA),
    "/abort_requests": Route(switch=Switch.DEV_MODE, is_own=True, body="any type"),
    "/collective_rpc": Route(switch=Switch.DEV_MODE, body="any type"),
    "/get_world_size": _OWN_DEV,
    "/server_info": _OWN_DEV,
    "/reset_prefix_cache": _DEV,
    "/reset_mm_cache": _DEV,
    "/reset_encoder_cache": _DEV,
    "/pause": _DEV,
    "/resume": _DEV,
    "/is_paused": _DEV,
    "/sleep": _DEV,
    "/wake_up": _DEV,
    "/is_sleeping": _DEV,
    "/release_kv_cache_memory": _DEV,
    "/init_weight_transfer_engine": _DEV,
    "/shutdown_weight_transfer_engine": _DEV,
    "/start_weight_update": _DEV,
    "/start_draft_weight_update": _DEV,
    "/update_weights": _DEV,
    "/finish_weight_update": Route(switch=Switch.DEV_MODE, body="optional"),
    "/update_weight_version": _DEV,
    "/weight_checker": _DEV,
    "/weight_info": _DEV,
    # Refused
    "/cohere/v2/chat": _USE_CHAT,
    "/cohere/v2/chat/render": _USE_CHAT,
    "/generative_scoring": _USE_CHAT,
    "/v1/decisions": _USE_CHAT,
    DECISIONS: _USE_CHAT,
    "/v1/audio/transcriptions": _NO_TRANSCRIPTION,
    "/v1/audio/translations": _NO_TRANSCRIPTION,
    "/v1/realtime": _NO_TRANSCRIPTION,
    "/health_generate": _USE_STATUS,
    "/ready": _USE_STATUS,
    "/readyz": _USE_STATUS,
    "/kv_event_sources": _USE_STATUS,
    "/start_profile": _ONE_ENGINE,
    "/stop_profile": _ONE_ENGINE,
    "/scale_elastic_ep": _ONE_ENGINE,
    "/is_scaling_elastic_ep": _ONE_ENGINE,
    "/v1/fault_tolerance/apply": _ONE_ENGINE,
    "/v1/fault_tolerance/status": _ONE_ENGINE,
    "/checkpoint/prepare": _ONE_ENGINE,
    "/checkpoint/restore": _ONE_ENGINE,
    "/checkpoint/status": _ONE_ENGINE,
}


def route_at(path: str) -> Route:
    """Look up a route. A path that vLLM lacks, such as one of raypool's own, gets the defaults."""
    return ROUTES.get(path, _SERVED)


def why_not_served(path: str, task: str | None = "generate") -> str | None:
    """The message for a request that no handler took, if the path is a route of vLLM's.

    `task` is that of the pool's model.
    """
    route = route_at(path.rstrip("/"))
    reason = route.refusal or (route.switch and route.switch.value)
    if route.tasks and task not in route.tasks:
        reason = wrong_task(task, route.tasks)
    elif route is _SCORES and task == "classify":
        reason = ONE_LABEL
    return f"{path} is not supported: {reason}" if reason else None


def wrong_task(task: str | None, needed: tuple[str, ...]) -> str:
    """Why a model with this task cannot do what needs one of those."""
    if task is None:
        return "this pool runs no model, as engine.replicas is 0"
    hint = "; start a pool with --runner pooling" if task == "generate" else ""
    return f"it needs a model whose task is {' or '.join(needed)}, and this pool's is {task}{hint}"
