"""Refuses, with the reason, a model whose images cannot be encoded apart from its prompts."""

from argparse import Namespace

from vllm.config import ModelConfig
from vllm.entrypoints.common.cli_args import init_parser_plugin, validate_api_server_args
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.mistral import is_mistral_tokenizer

from raypool.errors import ConfigError, suggestion

_DEPEND_ON_IMAGE_COUNT = ("DeepseekVLV2ForCausalLM", "H2OVLChatModel", "UnlimitedOCRForCausalLM")


def check_supported(model: ModelConfig, uses_model_processor: bool) -> int | None:
    """Returns how many images one prompt may have, if the model has a say in that."""
    if reason := _obstacle(model, uses_model_processor):
        raise _refusal(model, reason)
    if not model.is_multimodal_model:
        return None
    info = MULTIMODAL_REGISTRY.create_processor(model).info
    if not info.allowed_mm_limits.get("image"):
        raise _refusal(model, "vLLM gives it no `image` input, or engine.args limits that to 0")
    if uses_model_processor and (settings := model.multimodal_config.mm_processor_kwargs):
        _check_processor_keys(info, set(settings))
    return info.allowed_mm_limits["image"]


def check_parsers(args: Namespace) -> None:
    """The front end would find a wrong name too, but only after the weights have loaded."""
    args.structured_outputs_config.reasoning_parser = (
        args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    )
    init_parser_plugin(args)
    try:
        validate_api_server_args(args)
    except KeyError as error:
        raise ConfigError(f"engine.args: {error.args[0]}") from None


def _refusal(model: ModelConfig, reason: str) -> ConfigError:
    return ConfigError(f"model: {model.model} cannot be served: {reason}")


def _check_processor_keys(info: BaseProcessingInfo, names: set[str]) -> None:
    """vLLM drops an unknown key with a warning. No list of keys is whole, so only a typo fails."""
    try:
        by_modality = info.supported_mm_processor_kwargs
    except AttributeError:  # one of vLLM's own processors, which declares none
        return
    known = set(by_modality).union(*by_modality.values())
    for name in names - known:
        if hint := suggestion(name, known, likeness=0.85):
            raise ConfigError(f"processor.{name}: unknown key{hint}")


def _obstacle(model: ModelConfig, uses_model_processor: bool) -> str | None:
    if model.is_encoder_decoder:
        return "it reads its input by cross-attention, so its prompt has no place for rows"
    if model.runner_type != "generate":
        return "it does not generate text"
    if model.is_multimodal_model and model.using_transformers_backend():
        return (
            "vLLM would run it through its Transformers backend (model_impl), "
            "whose tower cannot be loaded apart from its language model"
        )
    if uses_model_processor and model.architecture in _DEPEND_ON_IMAGE_COUNT:
        return "how it processes an image depends on the prompt's other images"
    if is_mistral_tokenizer(cached_tokenizer_from_config(model)):
        return (
            "a Mistral-format tokenizer expands images itself. If the model also comes in Hugging "
            "Face's format, set tokenizer_mode, config_format and load_format to hf in engine.args"
        )
    if not model.is_multimodal_model:
        per_layer = getattr(model.hf_config, "hidden_size_per_layer_input", 0)
        if per_layer or model.architecture == "LongcatFlashNgramForCausalLM":
            return "its layers read token ids as well as embeddings, so rows cannot replace tokens"
        return "it is text-only, so set encoder.backend" if uses_model_processor else None
    return None
