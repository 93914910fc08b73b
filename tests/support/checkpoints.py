"""Tiny checkpoints with random weights: a family's real classes, a few layers deep."""

import json
import sys

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.servers import TEXT_MODEL

# Large enough that the image changes the tokens.
INIT = {"initializer_range": 0.1}
TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    **INIT,
}

VISION = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 112,
    "patch_size": 14,
    **INIT,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QUARTER_ROPE = {"partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
SQUARE = {"height": 112, "width": 112}


def chat_template(marker, **clips):
    others = "".join(f"{{% elif p.type == '{kind}' %}}{text}" for kind, text in clips.items())
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{% if p.type == 'image' %}" + marker + others + "{% else %}{{ p.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


QWEN_TEMPLATE = chat_template(
    "<|vision_start|><|image_pad|><|vision_end|>",
    video="<|vision_start|><|video_pad|><|vision_end|>",
)
VIDEO_SIZE = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
SOUND = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
HEARD = "<|audio_bos|><|AUDIO|><|audio_eos|>"
SOUND_TOKENS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}


def tokenizer_with(words=TEXT_MODEL, **special):
    """The tokenizer of `words`, with these special tokens; their ids; and the text config."""
    tokenizer = hf.AutoTokenizer.from_pretrained(words, extra_special_tokens=special)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in special.items()}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tokenizer, ids, {**TEXT, **ends, "vocab_size": len(tokenizer)}


def qwen(words, config_class, vision, layers=None, **rope):
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    text["vocab_size"] = len(tokenizer)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]} | rope
    sizes = {"depth": 3, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
    config = config_class(
        text_config={**text, **(layers or {}), "rope_parameters": rope},
        vision_config={**sizes, "out_hidden_size": 128, **vision, **INIT},
        **{f"{name}_id": value for name, value in ids.items()},
    )
    size = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    images = hf.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, size=size)
    return config, images, tokenizer, QWEN_TEMPLATE


def qwen3(words, config_class, deepstack, layers=None, **rope):
    vision = {"num_position_embeddings": 256, "deepstack_visual_indexes": deepstack}
    config, *parts, template = qwen(
        words, config_class, vision, layers, mrope_interleaved=True, **rope
    )
    return config, hf.Qwen3VLProcessor(
        *parts, hf.Qwen3VLVideoProcessor(size=VIDEO_SIZE), chat_template=template
    )


def qwen3_vl(words):
    return qwen3(words, hf.Qwen3VLConfig, [0, 1])


def qwen3_vl_moe(words):
    return qwen3(words, hf.Qwen3VLMoeConfig, [0, 1], EXPERTS | {"norm_topk_prob": True})


def qwen3_5(words):
    return qwen3(words, hf.Qwen3_5Config, [], HYBRID, **QUARTER_ROPE)


def qwen3_5_moe(words):
    layers = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}
    return qwen3(words, hf.Qwen3_5MoeConfig, [], layers, **QUARTER_ROPE)


def qwen2_5_vl(words):
    config, *parts, template = qwen(words, hf.Qwen2_5_VLConfig, {"fullatt_block_indexes": [2]})
    videos = hf.Qwen2VLVideoProcessor(size=VIDEO_SIZE)
    return config, hf.Qwen2_5_VLProcessor(*parts, videos, chat_template=template)


def llava_like(words, config_class, processor_class, images_class, **tiling):
    tokenizer, ids, text = tokenizer_with(words, image_token="<image>")
    config = config_class(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**text),
        image_token_index=ids["image_token"],
        image_seq_length=64,
        **tiling,
    )
    processor = processor_class(
        images_class(size={"shortest_edge": 112}, crop_size=SQUARE, **tiling),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>"),
    )
    return config, processor


def llava(words):
    return llava_like(words, hf.LlavaConfig, hf.LlavaProcessor, hf.CLIPImageProcessor)


def llava_next(words):
    classes = hf.LlavaNextConfig, hf.LlavaNextProcessor, hf.LlavaNextImageProcessor
    return llava_like(words, *classes, image_grid_pinpoints=[[112, 224], [224, 112], [224, 224]])


def gemma3(words):
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<image_soft_token>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
    )
    # Gemma's processor merges the newlines around an image into these tokens.
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    text |= {"vocab_size": len(tokenizer), "query_pre_attn_scalar": 64, "sliding_window": 24}
    config = hf.Gemma3Config(
        text_config={**text, "layer_types": ["sliding_attention", "full_attention"] * 2},
        vision_config={**VISION, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_index": value for name, value in ids.items()},
    )
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size=SQUARE),
        tokenizer,
        chat_template=chat_template("<start_of_image>"),
        image_seq_length=16,
    )
    return config, processor


def gemma4(words):
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<|image|>",
        boi_token="<|image>",
        eoi_token="<image|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        video_token="<|video|>",
    )
    text |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 16}
    text |= {"global_head_dim": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
    vision = {name: size for name, size in TEXT.items() if name != "max_position_embeddings"}
    vision |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "position_embedding_size": 1024}
    sound = {"hidden_size": 64, "num_hidden_layers": 2, "output_proj_dims": 64}
    config = hf.Gemma4Config(
        text_config=text,
        vision_config=vision | {"default_output_length": 70},
        audio_config=sound | INIT | {"subsampling_conv_channels": [128, 8]},
        vision_soft_tokens_per_image=70,
        eoa_token_index=ids.pop("eoa_token"),
        **{f"{name}_id": value for name, value in ids.items()},
    )
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        hf.Gemma4VideoProcessor(),
        chat_template=chat_template("<|image|>", video="<|video|>", audio="<|audio|>"),
        image_seq_length=70,
    )
    return config, processor


def glm(words, config_class, rotary_share, mrope_section):
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<|image|>",
        video_token="<|video|>",
        image_start_token="<|begin_of_image|>",
        image_end_token="<|end_of_image|>",
        video_start_token="<|begin_of_video|>",
        video_end_token="<|end_of_video|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": mrope_section}
    sizes = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
    config = config_class(
        text_config=text | {"rope_parameters": rope | {"partial_rotary_factor": rotary_share}},
        vision_config=sizes | INIT | {"out_hidden_size": 128},
        **{f"{name}_id": value for name, value in ids.items()},
    )
    template = chat_template(
        "<|begin_of_image|><|image|><|end_of_image|>",
        video="<|begin_of_video|><|video|><|end_of_video|>",
    )
    images, videos = hf.Glm46VImageProcessor, hf.Glm46VVideoProcessor
    return config, hf.Glm46VProcessor(
        images(size=VIDEO_SIZE), tokenizer, videos(size=VIDEO_SIZE), chat_template=template
    )


def glm4v(words):
    return glm(words, hf.Glm4vConfig, 0.5, [4, 6, 6])


def glm_ocr(words):
    return glm(words, hf.GlmOcrConfig, 1.0, [12, 10, 10])


def internvl(words):
    tokenizer, ids, text = tokenizer_with(
        words,
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        vision_config={**VISION, "image_size": [112, 112], "patch_size": [14, 14]},
        text_config=hf.Qwen2Config(**text),
        image_token_id=ids["context_image_token"],
        image_seq_length=16,
    )
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=4),
        tokenizer,
        hf.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=16,
        chat_template=chat_template("<IMG_CONTEXT>", video="<video>"),
    )
    return config, processor


def pixtral_processor(tokenizer, ids):
    tokens = {name: tokenizer.convert_ids_to_tokens(id) for name, id in ids.items()}
    return hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 224}, patch_size=14),
        tokenizer,
        patch_size=14,
        spatial_merge_size=2,
        chat_template=chat_template(tokens["image_token"]),
        **tokens,
    )


def mistral3(words):
    tokenizer, ids, text = tokenizer_with(
        words, image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]"
    )
    config = hf.Mistral3Config(
        vision_config=hf.PixtralVisionConfig(**VISION | {"image_size": 224}),
        text_config=hf.MistralConfig(
            **text, sliding_window=None, architectures=["MistralForCausalLM"]
        ),
        image_token_index=ids["image_token"],
        tie_word_embeddings=False,
    )
    return config, pixtral_processor(tokenizer, ids)


def lighton_ocr(words):
    tokenizer, ids, text = tokenizer_with(
        words, image_token="<|image_pad|>", image_break_token="<|pad|>", image_end_token="<|end|>"
    )
    config = hf.LightOnOcrConfig(
        vision_config=hf.PixtralVisionConfig(**VISION | {"image_size": 224}),
        text_config=hf.Qwen3Config(**text, architectures=["Qwen3ForCausalLM"]),
        image_token_id=ids["image_token"],
        tie_word_embeddings=False,
        # The published checkpoints also have these entries of Mistral 3's, which vLLM reads.
        image_token_index=ids["image_token"],
        projector_hidden_act="gelu",
        multimodal_projector_bias=False,
        vision_feature_layer=-1,
    )
    return config, pixtral_processor(tokenizer, ids)


def paddleocr_vl(words):
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<|IMAGE_PLACEHOLDER|>",
        video_token="<|VIDEO_PLACEHOLDER|>",
        vision_start_token="<|IMAGE_START|>",
        vision_end_token="<|IMAGE_END|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    config = hf.PaddleOCRVLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=VISION,
        **{f"{name}_id": value for name, value in ids.items()},
    )
    template = chat_template("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>")
    images = hf.PaddleOCRVLImageProcessor(size=VIDEO_SIZE)
    return config, hf.PaddleOCRVLProcessor(images, tokenizer, chat_template=template)


def llava_onevision(words):
    tokenizer, ids, text = tokenizer_with(words, image_token="<image>", video_token="<video>")
    tiling = {"image_grid_pinpoints": [[112, 224], [224, 112], [224, 224]]}
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**VISION, vision_use_head=False),
        text_config=hf.Qwen2Config(**text),
        **{f"{name}_index": value for name, value in ids.items()},
        **tiling,
    )
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=SQUARE, **tiling),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(size=SQUARE),
        num_image_tokens=64,
        vision_feature_select_strategy="full",
        chat_template=chat_template("<image>", video="<video>"),
    )
    return config, processor


def qwen2_audio(words):
    tokenizer, ids, text = tokenizer_with(words, **SOUND_TOKENS)
    config = hf.Qwen2AudioConfig(
        audio_config=SOUND | INIT,
        text_config=hf.Qwen2Config(**text),
        audio_token_index=ids["audio_token"],
    )
    features, template = hf.WhisperFeatureExtractor(128), chat_template("", audio=HEARD)
    return config, hf.Qwen2AudioProcessor(features, tokenizer, chat_template=template)


def qwen2_5_omni(words):
    """Its thinker, which has both towers."""
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<|IMAGE|>",
        video_token="<|VIDEO|>",
        vision_bos_token="<|vision_bos|>",
        vision_eos_token="<|vision_eos|>",
        **SOUND_TOKENS,
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    sizes = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
    thinker = hf.Qwen2_5OmniThinkerConfig(
        audio_config=SOUND | INIT | {"output_dim": 128},
        vision_config=sizes | INIT | {"out_hidden_size": 128, "fullatt_block_indexes": [1]},
        text_config=text | {"rope_parameters": rope},
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "video", "audio")},
        **{
            f"{kind}_{edge}_token_id": ids[f"{kind}_{token}_token"]
            for kind in ("audio", "vision")
            for edge, token in (("start", "bos"), ("end", "eos"))
        },
    )
    seen = "<|vision_bos|><|{}|><|vision_eos|>".format
    processor = hf.Qwen2_5OmniProcessor(
        hf.Qwen2VLImageProcessor(size=VIDEO_SIZE),
        hf.Qwen2VLVideoProcessor(size=VIDEO_SIZE),
        hf.WhisperFeatureExtractor(128),
        tokenizer,
        chat_template=chat_template(seen("IMAGE"), video=seen("VIDEO"), audio=HEARD),
    )
    return hf.Qwen2_5OmniConfig(
        thinker_config=thinker.to_dict(), enable_audio_output=False
    ), processor


def qwen3_omni(words):
    """Its thinker. Deepstack makes the embeddings of its images wider than those of its audio."""
    tokenizer, ids, text = tokenizer_with(
        words,
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_bos_token="<|vision_start|>",
        vision_eos_token="<|vision_end|>",
        audio_token="<|audio_pad|>",
        audio_bos_token="<|audio_start|>",
        audio_eos_token="<|audio_end|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    sizes = {"depth": 3, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
    sizes |= {"num_position_embeddings": 256, "deepstack_visual_indexes": [0, 1]}
    # The published checkpoints also have these entries, which vLLM reads.
    sizes |= {"image_size": 256, "apply_vit_abs_pos_embed": True}
    thinker = hf.Qwen3OmniMoeThinkerConfig(
        audio_config=SOUND | INIT | {"output_dim": 128, "downsample_hidden_size": 16},
        vision_config=sizes | INIT | {"out_hidden_size": 128},
        text_config=text | EXPERTS | {"rope_parameters": rope | {"mrope_interleaved": True}},
        **{f"{kind}_token_id": ids[f"{kind}_token"] for kind in ("image", "video", "audio")},
        **{
            f"{kind}_{edge}_token_id": ids[f"{kind}_{token}_token"]
            for kind in ("audio", "vision")
            for edge, token in (("start", "bos"), ("end", "eos"))
        },
        **INIT,
    )
    seen = "<|vision_start|><|{}_pad|><|vision_end|>".format
    heard = "<|audio_start|><|audio_pad|><|audio_end|>"
    processor = hf.Qwen3OmniMoeProcessor(
        hf.Qwen2VLImageProcessor(patch_size=16, size=VIDEO_SIZE),
        hf.Qwen2VLVideoProcessor(patch_size=16, size=VIDEO_SIZE),
        hf.WhisperFeatureExtractor(128),
        tokenizer,
        chat_template=chat_template(seen("image"), video=seen("video"), audio=heard),
    )
    config = hf.Qwen3OmniMoeConfig(thinker_config=thinker.to_dict(), enable_audio_output=False)
    return config, processor


WITH_SOUND = {
    "qwen2_audio": (qwen2_audio, "Qwen2AudioForConditionalGeneration"),
    "qwen2_5_omni": (qwen2_5_omni, "Qwen2_5OmniForConditionalGeneration"),
    "qwen3_omni": (qwen3_omni, "Qwen3OmniMoeForConditionalGeneration"),
}
FAMILIES = {
    family.__name__: family
    for family in (
        qwen3_vl,
        qwen3_vl_moe,
        qwen3_5,
        qwen3_5_moe,
        qwen2_5_vl,
        llava,
        llava_next,
        llava_onevision,
        gemma3,
        gemma4,
        glm4v,
        glm_ocr,
        internvl,
        mistral3,
        lighton_ocr,
        paddleocr_vl,
    )
}


def byte_tokenizer(folder):
    """One token for each byte. Triton's interpreter is slow to sample from a real vocabulary."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special, *sorted(ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = hf.GPT2Tokenizer(vocabulary, [], bos_token=special[1], eos_token=special[2])
    tokenizer.pad_token = special[0]
    tokenizer.save_pretrained(folder)
    return folder


def add_expert_group():
    """Let this process load a mixture of experts, even if it has loaded a dense model.

    vLLM makes its process groups for the first model, and makes none for experts if that is dense.
    """
    state = sys.modules.get("vllm.distributed.parallel_state")
    if state and state._TP and not state._EP:
        state._EP = state._TP


def build(family, parent, words=TEXT_MODEL, dtype=torch.float32):
    add_expert_group()
    torch.manual_seed(0)
    make, kind = WITH_SOUND.get(family) or (FAMILIES[family], None)
    config, processor = make(words)
    model = (getattr(hf, kind) if kind else hf.AutoModelForImageTextToText.from_config)(config)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma's projector starts at zero
            torch.nn.init.normal_(weight, std=0.1)
    for component in (model.to(dtype), processor):
        component.save_pretrained(parent / family)
    if family == "lighton_ocr":
        name_lighton_as_published(parent / family / "config.json")
    if family == "qwen3_vl_moe":
        turn_experts_as_published(parent / family / "model.safetensors")
    if family in ("llava", "llava_next", "llava_onevision", "gemma3"):
        name_tower_as_published(parent / family / "model.safetensors")
    return str(parent / family)


def name_tower_as_published(path):
    """transformers has dropped a level from CLIP's and SigLIP's names, which vLLM expects."""
    old, new = "vision_tower.", "vision_tower.vision_model."
    save_file({name.replace(old, new): w.clone() for name, w in load_file(path).items()}, path)


def name_lighton_as_published(path):
    """transformers saves the model under newer names than those that vLLM knows."""
    names = {"architectures": ["LightOnOCRForConditionalGeneration"], "model_type": "mistral3"}
    path.write_text(json.dumps(json.loads(path.read_text()) | names))


def turn_experts_as_published(path):
    """vLLM expects the experts' weights transposed, and transformers does not save them so."""
    weights = {name: w.mT if ".experts." in name else w for name, w in load_file(path).items()}
    save_file({name: w.contiguous().clone() for name, w in weights.items()}, path)


def text_model(parent, width):
    torch.manual_seed(0)
    tokenizer, _, sizes = tokenizer_with()
    config = hf.LlamaConfig(**sizes | {"hidden_size": width, "num_hidden_layers": 2})
    for component in (hf.AutoModelForCausalLM.from_config(config), tokenizer):
        component.save_pretrained(parent / "text")
    return str(parent / "text")
