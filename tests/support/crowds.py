"""The families that process an image otherwise in a crowd. transformers has no class for them."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints import VISION, chat_template, tokenizer_with

# The published checkpoints bring a config class like this one, and vLLM has the rest.
H2OVL_CONFIG = """
from transformers import LlamaConfig, PreTrainedConfig


class H2OVLChatConfig(PreTrainedConfig):
    model_type = "h2ovl_chat"

    def __init__(self, vision_config=None, llm_config=None, **kwargs):
        self.vision_config = PreTrainedConfig(**vision_config or {})
        self.llm_config = LlamaConfig(**llm_config or {})
        super().__init__(**kwargs)
"""


def save(folder, tokenizer, config):
    tokenizer.chat_template = chat_template("<image>")
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def h2ovl(parent):
    """A whole checkpoint, which needs `trust_remote_code`."""
    tokenizer, _, text = tokenizer_with(
        marker="<image>", start="<img>", end="</img>", context="<IMG_CONTEXT>"
    )
    vision = VISION | {"hidden_act": "gelu", "norm_type": "layer_norm", "layer_norm_eps": 1e-6}
    vision |= {"qkv_bias": True, "qk_normalization": False, "initializer_factor": 1.0}
    config = {
        "architectures": ["H2OVLChatModel"],
        "model_type": "h2ovl_chat",
        "auto_map": {"AutoConfig": "configuration_h2ovl.H2OVLChatConfig"},
        "llm_config": text | {"architectures": ["LlamaForCausalLM"]},
        "vision_config": vision,
        **{"min_dynamic_patch": 1, "max_dynamic_patch": 6, "dynamic_image_size": True},
        **{"use_thumbnail": True, "use_msac": True, "force_image_size": 112},
        **{"downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1},
    }
    save(folder := parent / "h2ovl", tokenizer, config)
    (folder / "configuration_h2ovl.py").write_text(H2OVL_CONFIG)
    torch.manual_seed(0)
    language = hf.LlamaForCausalLM(hf.LlamaConfig(**text)).state_dict()
    weights = {f"language_model.{name}": weight for name, weight in language.items()}
    save_file(weights | intern_tower(), folder / "model.safetensors")
    return str(folder)


def intern_tower():
    width, inner = VISION["hidden_size"], VISION["intermediate_size"]
    layers = {"mlp1.0": (4 * width,), "mlp1.1": (width, 4 * width), "mlp1.3": (width, width)}
    layers["vision_model.embeddings.patch_embedding"] = width, 3, 14, 14
    weights = {
        "vision_model.embeddings.class_embedding": torch.randn(1, 1, width),
        "vision_model.embeddings.position_embedding": torch.randn(1, 65, width),
    }
    block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm1": (width,)}
    block |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner), "norm2": (width,)}
    for index in range(VISION["num_hidden_layers"]):
        prefix = f"vision_model.encoder.layers.{index}"
        layers |= {f"{prefix}.{name}": shape for name, shape in block.items()}
        weights |= {f"{prefix}.{name}": torch.ones(width) for name in ("ls1", "ls2")}
    for name, shape in layers.items():
        is_norm = len(shape) == 1
        weights[f"{name}.weight"] = torch.ones(shape) if is_norm else 0.1 * torch.randn(shape)
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    return weights


def without_weights(folder, config, processor):
    """DeepSeek's towers have one size, which is too large for a test."""
    tokenizer, _, text = tokenizer_with(marker="<image>", user="<|User|>", bot="<|Assistant|>")
    save(folder, tokenizer, config | {"tile_tag": "2D", "language_config": text})
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


def deepseek_vl2(parent):
    sizes = {"candidate_resolutions": [[384, 384], [384, 768], [768, 384], [1152, 384]]}
    config = {"architectures": ["DeepseekVLV2ForCausalLM"], "model_type": "deepseek_vl_v2"}
    processor = {
        "processor_class": "DeepseekVLV2Processor",
        "patch_size": 14,
        "downsample_ratio": 2,
    }
    return without_weights(parent / "deepseek_vl2", config | sizes, processor | sizes)


def unlimited_ocr(parent):
    config = {"architectures": ["UnlimitedOCRForCausalLM"], "model_type": "unlimited-ocr"}
    return without_weights(parent / "unlimited_ocr", config, {"patch_size": 16})
