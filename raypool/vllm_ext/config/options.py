"""The options of `vllm serve` that do not simply pass to vLLM. docs/migrating.md lists them."""

from collections.abc import Mapping


def _by_name(reasons: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in reasons.items() for name in names.split()}


NO_EFFECT = _by_name(
    {
        "the pool has its own cache": (
            "mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb"
        ),
        "engines never run a tower": "skip_mm_profiling",
        "raypool places the engines": "distributed_executor_backend data_parallel_backend",
        "it is always on": "enable_request_id_headers enable_server_load_tracking",
        "set server.replicas": "api_server_count",
        "raypool sets up its own HTTP server": (
            "disable_access_log_for_endpoints "
            "disable_uvicorn_access_log uvicorn_log_level "
            "h11_max_header_count h11_max_incomplete_event_size"
        ),
    }
)
"""Accepted, with a notice at start-up, since leaving them out changes no answer."""

REFUSED = _by_name(
    {
        "raypool's HTTP server does not have it": (
            "enable_ssl_refresh grpc grpc_port headless ssl_cert_reqs ssl_ciphers uds"
        ),
        "raypool sets it, to pass rows to the engine": (
            "ec_transfer_config language_model_only mm_encoder_only worker_cls"
        ),
        "raypool does not support it": (
            "enable_elastic_ep enable_fault_tolerance enable_mm_embeds enable_prompt_embeds "
            "mm_tensor_refs_config skip_tokenizer_init tokens_only"
        ),
        "adapters may change only the language model, and a request must name its own": (
            "default_mm_loras enable_tower_connector_lora"
        ),
        "an engine runs on one node": "nnodes node_rank",
        "it is a flag of `raypool serve`, not a key": "config host port",
        "use the top-level key `model`": "model model_tag",
        # A config moves these to their keys, unless it was built from a ready `EngineConfig`.
        "it has a key of its own": (
            "allowed_local_media_path allowed_media_domains api_key mm_processor_kwargs"
        ),
    }
)


def refusal(name: str) -> str | None:
    if name.startswith(("data_parallel_", "dp_supervisor_")) and name not in NO_EFFECT:
        return "engines are independent replicas; use `engine.replicas`"
    return REFUSED.get(name)
