"""Refuses, with the reason, a model whose media cannot be encoded apart from its prompts."""

from argparse import Namespace

from vllm.config import ModelConfig
from vllm.entrypoints.common.cli_args import init_parser_plugin, validate_api_server_args
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.multimodal.utils import get_load_audio_from_video
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.mistral import is_mistral_tokenizer

from raypool.errors import ConfigError, suggestion
from raypool.protocol.media import MODALITIES, Modality
from raypool.vllm_compat.architectures import CROWD_SIZES, refusal_of

AUDIO_IN_VIDEO = (
    "use_audio_in_video and load_audio_from_video are not supported, as they weave two items into "
    "one span; send the file again as an audio part"
)
CROSS_ATTENTION = "it reads its input by cross-attention, so its prompt has no place for embeddings"
IO_PLUGIN = "its IO processor plugin would read media in the front end, apart from the pool"
TRANSFORMERS_BACKEND = (
    "vLLM would run it through its Transformers backend (model_impl), "
    "whose tower cannot be loaded apart from its language model"
)


def check_supported(model: ModelConfig, uses_model_processor: bool) -> dict[Modality, int]:
    """Raise if the model is unsupported, or else return one prompt's limit for each modality.

    The result is empty for a text-only model.
    """
    if reason := _obstacle(model, uses_model_processor):
        raise refusal(model, reason)
    if not model.is_multimodal_model:
        return {}
    info = MULTIMODAL_REGISTRY.create_processor(model).info
    limits = {each: n for each in MODALITIES if (n := info.allowed_mm_limits.get(each))}
    if not limits:
        cause = (
            "vLLM gives it no `image`, `video` or `audio` input, or engine.args limits that to 0"
        )
        raise refusal(model, cause)
    settings = model.multimodal_config.mm_processor_kwargs or {}
    if uses_model_processor and settings:
        _check_processor_keys(info, set(settings))
    if "video" in info.supported_mm_limits and model.multimodal_config.get_video_pruning_spec():
        raise ConfigError(
            "engine.args.video_pruning_rate: raypool does not support it, as it changes the width "
            "of every row and the positions of a video's tokens"
        )
    if "video" in limits and get_load_audio_from_video(settings):
        raise ConfigError(f"processor: {AUDIO_IN_VIDEO}")
    return limits


def deepstack_levels(model: ModelConfig) -> int:
    """Return how many of the first layers take deepstack features, which widen the embeddings."""
    config = getattr(model.hf_config, "thinker_config", model.hf_config)
    vision = getattr(config, "vision_config", None)
    return len(getattr(vision, "deepstack_visual_indexes", None) or ())


def crowd_size(model: ModelConfig) -> int | None:
    """Return the fewest images in a prompt with which the processor treats each one otherwise."""
    size = CROWD_SIZES.get(model.architecture)
    # Unlimited-OCR-2 has the same architecture as its first version, and crops each page by itself.
    return None if size and getattr(model.hf_text_config, "unlimited_ocr2", False) else size


def check_parsers(args: Namespace) -> None:
    """Raise on an unknown tool or reasoning parser now, not after the weights have loaded."""
    args.structured_outputs_config.reasoning_parser = (
        args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    )
    init_parser_plugin(args)
    try:
        validate_api_server_args(args)
    except KeyError as error:
        raise ConfigError(f"engine.args: {error.args[0]}") from None


def check_chunking(model: ModelConfig, args: Namespace) -> None:
    """Refuse a hybrid model that has prefix caching but no chunked prefill, as it would hang.

    To cache such a model's state, vLLM splits each prompt at a block boundary. Without chunked
    prefill, it then never schedules the first part.
    """
    if not model.is_hybrid or args.enable_chunked_prefill is not False:
        return
    caches = args.enable_prefix_caching
    if model.is_prefix_caching_supported if caches is None else caches:
        raise ConfigError(
            "a hybrid model can cache prefixes only with chunked prefill. Leave out "
            "--no-enable-chunked-prefill, or pass --no-enable-prefix-caching too"
        )


def refusal(model: ModelConfig, reason: str) -> ConfigError:
    return ConfigError(f"model: {model.model} cannot be served: {reason}")


def _check_processor_keys(info: BaseProcessingInfo, names: set[str]) -> None:
    """Raise if a processor key looks like a typo, which vLLM would drop with only a warning.

    Other unknown keys pass, because no list of the valid keys is complete.
    """
    try:
        by_modality = info.supported_mm_processor_kwargs
    except AttributeError:  # vLLM's own processors declare no keys
        return
    known = set(by_modality).union(*by_modality.values())
    for name in names - known:
        if hint := suggestion(name, known, likeness=0.85):
            raise ConfigError(f"processor.{name}: unknown key{hint}")


def _obstacle(model: ModelConfig, uses_model_processor: bool) -> str | None:
    if model.is_encoder_decoder:
        return CROSS_ATTENTION
    if model.runner_type not in ("generate", "pooling"):
        return f"a pool has no routes for the runner {model.runner_type}"
    if model.io_processor_plugin or getattr(model.hf_config, "io_processor_plugin", None):
        return IO_PLUGIN
    if model.runner_type == "pooling" and not model.is_multimodal_model:
        return "it is a text-only pooling model, so a pool has nothing to encode for it"
    if model.is_multimodal_model and model.using_transformers_backend():
        return TRANSFORMERS_BACKEND
    vision_args = getattr(getattr(model.hf_config, "vision_config", None), "args", None) or {}
    is_dynamic = "min_num_patches" in vision_args  # which is how Nemotron's processor decides
    if reason := refusal_of(model.architecture, uses_model_processor, is_dynamic):
        return reason
    if is_mistral_tokenizer(cached_tokenizer_from_config(model)):
        return (
            "a Mistral-format tokenizer expands images itself. If the model also comes in Hugging "
            "Face's format, set tokenizer_mode, config_format and load_format to hf in engine.args"
        )
    if not model.is_multimodal_model:
        per_layer = getattr(model.hf_config, "hidden_size_per_layer_input", 0)
        if per_layer or model.architecture == "LongcatFlashNgramForCausalLM":
            return (
                "its layers read token ids as well as embeddings, so an item cannot replace tokens"
            )
        return "it is text-only, so set encoder.backend" if uses_model_processor else None
    return None
