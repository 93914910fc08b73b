"""The routes of `vllm serve` that raypool lacks, or that are off. Each gets a 404 with why."""

_REASONS = {
    "use /v1/chat/completions": "/cohere/v2/chat /generative_scoring /v1/decisions /v1/systemone",
    "raypool serves only models that generate text from text and images": (
        "/v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank /v1/rerank "
        "/v2/rerank /v1/audio /v1/realtime"
    ),
    "start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": (
        "/v1/load_lora_adapter /v1/unload_lora_adapter"
    ),
    "start the server with VLLM_SERVER_DEV_MODE=1": (
        "/reset_prefix_cache /reset_mm_cache /reset_encoder_cache /abort_requests /server_info "
        "/sleep /wake_up /is_sleeping /release_kv_cache_memory /pause /resume /is_paused "
        "/init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update "
        "/start_draft_weight_update /update_weights /finish_weight_update /update_weight_version "
        "/weight_checker /weight_info /get_world_size /collective_rpc"
    ),
    "start the server with --enable-scale-out": "/inference/v1/abort_requests",
    "it needs --enable-scale-out, and the encoder backend `vllm`": (
        "/inference/v1/render_fingerprint"
    ),
    "use /health, /metrics and /v1/pool": "/health_generate /ready /readyz /kv_event_sources",
    "it controls one vLLM engine, and a pool has many": (
        "/start_profile /stop_profile /scale_elastic_ep /is_scaling_elastic_ep /v1/fault_tolerance "
        "/checkpoint"
    ),
}
REFUSED = {path: reason for reason, paths in _REASONS.items() for path in paths.split()}


def refusal(path: str) -> str | None:
    """Covers what lies under a route too."""
    reasons = (reason for route, reason in REFUSED.items() if f"{path}/".startswith(f"{route}/"))
    return next((f"{path} is not supported: {reason}" for reason in reasons), None)
