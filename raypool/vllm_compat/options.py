"""The options of `vllm serve` that do not simply pass to vLLM. docs/migrating.md lists them."""

from argparse import Namespace
from collections.abc import Mapping


def _by_name(reasons: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in reasons.items() for name in names.split()}


_NO_PEERS = "engines and encoders each hold a part of the model, so none can copy a peer's weights"
AUDIO_FILE_SIZE = "media_io_kwargs.audio.max_filesize_mb is not supported; set media.max_clip_size"

NO_EFFECT = _by_name(
    {
        "the pool has its own cache": (
            "mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb"
        ),
        "raypool places the engines": "distributed_executor_backend data_parallel_backend",
        "it is always on": "enable_request_id_headers enable_server_load_tracking",
        "a front end scores late interaction, so that no engine has to keep a query": (
            "enable_flash_late_interaction"
        ),
        "set server.replicas": "api_server_count",
        "raypool sets up its own HTTP server": (
            "endpoint_plugin_stop_timeout h11_max_header_count h11_max_incomplete_event_size"
        ),
    }
)
"""The options that are ignored with a notice at start-up, since they would change no answer."""

REFUSED = _by_name(
    {
        "raypool's HTTP server does not have it": (
            "enable_ssl_refresh grpc grpc_port headless ssl_cert_reqs ssl_ciphers uds"
        ),
        "raypool sets it, to pass embeddings to the engine": (
            "ec_transfer_config language_model_only mm_encoder_only worker_cls"
        ),
        "raypool does not support it": (
            "enable_elastic_ep enable_fault_tolerance enable_mm_embeds enable_prompt_embeds "
            "mm_tensor_refs_config skip_tokenizer_init tokens_only"
        ),
        "a request must name the adapter that it uses": "default_mm_loras",
        "it makes vLLM's data-parallel ranks wait for each other, and engines are independent": (
            "enable_prefill_hold prefill_hold_max_wait prefill_hold_ttft_weight"
        ),
        _NO_PEERS: "model_share_config",
        "an engine runs on one node": "nnodes node_rank",
        "it is a flag of `raypool serve`, not a key": "config host port",
        "use the top-level key `model`": "model model_tag",
        # `Config` moves these to their own keys, unless it is given an `EngineConfig` object.
        "it has a key of its own": (
            "allowed_local_media_path allowed_media_domains api_key mm_processor_kwargs"
        ),
    }
)

_REFUSED_TRANSPORTS = {
    "sharded_rdt": "vLLM's workers to be Ray actors, and a pool's are not",
    "inproc": "vLLM's workers to run in the trainer's process, and a pool's do not",
}


def refusal(name: str) -> str | None:
    if name.startswith(("data_parallel_", "dp_supervisor_")) and name not in NO_EFFECT:
        return "engines are independent replicas; use `engine.replicas`"
    return REFUSED.get(name)


def refused_value(args: Namespace) -> str | None:
    """Return an error message if an otherwise supported option has a value that a pool refuses."""
    transport = getattr(args.weight_transfer_config, "backend", None)
    if need := _REFUSED_TRANSPORTS.get(transport or ""):
        return f"weight_transfer_config: {transport} needs {need}; use nccl, ipc or sparse_disk"
    if args.lora_modules and not args.enable_lora:
        return "lora_modules: it needs enable_lora"
    if args.load_format == "model_share":
        return f"load_format: model_share is not supported, as {_NO_PEERS}"
    if getattr(args.aux_output_config, "object_key_prefix", None):
        return (
            "aux_output_config.object_key_prefix: each start of an engine needs a new one, and a "
            "pool would give the same to all its engines and their replacements"
        )
    if "max_filesize_mb" in (args.media_io_kwargs.get("audio") or ()):
        return AUDIO_FILE_SIZE
    return None
