"""The names of vLLM's that raypool uses as text, which no import would find broken by an upgrade.

tests/vllm_compat/test_names.py checks each name against the installed vLLM. The routes are in
`routes.py`, and the flags that a pool refuses or ignores are in `options.py`. This module imports
nothing, so any package may use it.
"""


class Flag:
    """Options of `vllm serve`, spelled as the keys of `engine.args`."""

    ALLOWED_LOCAL_MEDIA_PATH = "allowed_local_media_path"
    ALLOWED_MEDIA_DOMAINS = "allowed_media_domains"
    API_KEY = "api_key"
    DATA_PARALLEL_SIZE = "data_parallel_size"
    DISABLE_LOG_STATS = "disable_log_stats"
    DTYPE = "dtype"
    ENABLE_LOG_REQUESTS = "enable_log_requests"
    ENABLE_LORA = "enable_lora"
    ENABLE_TOWER_LORA = "enable_tower_connector_lora"
    GPU_MEMORY_UTILIZATION = "gpu_memory_utilization"
    HF_TOKEN = "hf_token"
    LORA_MODULES = "lora_modules"
    MEDIA_IO_KWARGS = "media_io_kwargs"
    MM_PROCESSOR_KWARGS = "mm_processor_kwargs"
    REVISION = "revision"
    RUNNER = "runner"
    SCHEDULING_POLICY = "scheduling_policy"
    SERVED_MODEL_NAME = "served_model_name"
    SSL_CERTFILE = "ssl_certfile"
    SSL_KEYFILE = "ssl_keyfile"
    WEIGHT_TRANSFER_CONFIG = "weight_transfer_config"

    PARALLEL_SIZES = (
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
    )
    """The options whose product is the number of GPUs of one engine."""
    PATHS = (
        "chat_template",
        "hf_config_path",
        "tokenizer",
        "reasoning_parser_plugin",
        "tool_parser_plugin",
    )
    """The options that may name a local file or folder."""
    FOR_TLS = (SSL_KEYFILE, SSL_CERTFILE, "ssl_ca_certs")
    FOR_TRAINERS = ("enable_sleep_mode", WEIGHT_TRANSFER_CONFIG, "worker_extension_cls")
    FOR_PEERS = ("kv_transfer_config", "kv_events_config")
    """The options with which programs on other nodes connect to the engines."""


class Variable:
    """vLLM's environment variables."""

    API_KEY = "VLLM_API_KEY"
    DEV_MODE = "VLLM_SERVER_DEV_MODE"
    HOST_IP = "VLLM_HOST_IP"
    LOGGING_LEVEL = "VLLM_LOGGING_LEVEL"
    MAX_DECODE_BYTES = "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES"
    MOONCAKE_PORT = "VLLM_MOONCAKE_BOOTSTRAP_PORT"
    NIXL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"
    P2P_PORT = "VLLM_P2P_SIDE_CHANNEL_PORT"
    RESPONSES_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
    RPC_BASE_PATH = "VLLM_RPC_BASE_PATH"
    RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

    FOR_TRAINERS = ("VLLM_ALLOW_INSECURE_SERIALIZATION", "VLLM_RELOAD_MODE", DEV_MODE)


class Method:
    """The methods of vLLM's workers that trainers call. vLLM's routes have the same names."""

    INIT = "init_weight_transfer_engine"
    SHUTDOWN = "shutdown_weight_transfer_engine"
    START = "start_weight_update"
    START_DRAFT = "start_draft_weight_update"
    UPDATE = "update_weights"
    FINISH = "finish_weight_update"
    RELOAD = "reload_weights"
    CHECKSUM = "compute_weight_checksums"


class Transport:
    """The backends of `--weight-transfer-config` that a pool treats specially."""

    SPARSE_DISK = "sparse_disk"
    SPARSE_NCCL = "sparse_nccl"


class Metric:
    """vLLM's Prometheus metrics from which an engine reports its status."""

    PREFIX = "vllm:"
    KV_CACHE_SHARE = "vllm:kv_cache_usage_perc"
    PREEMPTIONS = "vllm:num_preemptions_total"
    PROMPT_TOKENS = "vllm:prompt_tokens_total"
    TOKENS = "vllm:generation_tokens_total"
    WAITING = "vllm:num_requests_waiting"
