"""Tiny vision models for the transformers backend. Making them needs no network."""

import torch
import transformers as hf
from safetensors.torch import save_file

TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SIZED = {**TOWER, "intermediate_size": 64, "image_size": 32}
SQUARE = {"size": {"height": 32, "width": 32}}
CROP = {"size": {"shortest_edge": 36}, "crop_size": SQUARE["size"]}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
FAMILIES = {
    "vit": lambda: (hf.ViTConfig(**SIZED), hf.ViTImageProcessor(**SQUARE)),
    "siglip": lambda: (
        hf.SiglipConfig(vision_config=SIZED, text_config=TEXT),
        hf.SiglipImageProcessor(**SQUARE),
    ),
    "clip": lambda: (
        hf.CLIPConfig(vision_config=SIZED, text_config=TEXT),
        hf.CLIPImageProcessor(**CROP),
    ),
    # As published, the model's size is not the one that its processor makes.
    "dinov2": lambda: (hf.Dinov2Config(**TOWER, image_size=64), hf.BitImageProcessor(**CROP)),
}


def save(family, folder):
    config, processor = FAMILIES[family]()
    model, projector = hf.AutoModel.from_config(config).eval(), torch.nn.Linear(32, 48)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_file(projector.state_dict(), folder / "projector.safetensors")
    return getattr(model, "vision_model", model), processor, projector
