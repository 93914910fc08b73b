"""The architectures that raypool knows by name, as nothing in their configs shows their traits."""

CROWD_SIZES = {"DeepseekVLV2ForCausalLM": 3, "H2OVLChatModel": 2, "UnlimitedOCRForCausalLM": 2}
"""From this many images in a prompt, the processor cuts each of them into fewer tiles."""

UNMARKED = "vLLM does not mark its language model, so each encoder would load all of it"

REFUSED_WITH_ANY_BACKEND = {
    "it only transcribes, and a pool has no routes for that": (
        "FireRedASR2ForConditionalGeneration",
        "FunASRForConditionalGeneration",
        "MingV3ASRForConditionalGeneration",
        "MossTranscribeDiarizeForConditionalGeneration",
    ),
    "its media work only in vLLM's Rust front end": ("Glm5NextForConditionalGeneration",),
    "it pads an image's tokens by their position in the prompt": (
        "DeepseekV4ForConditionalGeneration",
    ),
    "no language model reads its tower's output, so there is no prompt to put embeddings in": (
        "CLIPModel",
        "Siglip2Model",
        "SiglipModel",
        "Terratorch",
    ),
    "it answers only vLLM's routes for structured decisions, which a pool does not have": (
        "ClefFlashForJointSchema",
        "ClefOmniForJointSchema",
    ),
}
REFUSED_WITH_ITS_OWN_PROCESSOR = {
    UNMARKED: (
        "ColModernVBertForRetrieval",
        "DiffusionGemmaForBlockDiffusion",
        "Inkling2ForConditionalGeneration",
        "Inkling2LoopForConditionalGeneration",
        "InklingForConditionalGeneration",
        "LlavaOnevision2ForConditionalGeneration",
        "MiniMaxM3SparseForConditionalGeneration",
        "ModernVBertModel",
        "MuseSparkForConditionalGeneration",
    ),
}
REFUSED_WITH_DYNAMIC_RESOLUTION = {
    "its dynamic resolution gives the images a budget that depends on the whole prompt": (
        "NemotronH_Nano_Omni_Reasoning_V3",
        "NemotronH_Nano_VL_V2",
        "NemotronH_Omni_Reasoning_V3",
        "NemotronH_Super_Omni_Reasoning_V3",
    ),
}


def refusal_of(architecture: str, uses_model_processor: bool, is_dynamic: bool) -> str | None:
    """Why this architecture is refused, if it is. `is_dynamic` is for its image resolution."""
    refused = dict[str, tuple[str, ...]](REFUSED_WITH_ANY_BACKEND)
    if uses_model_processor:
        refused |= REFUSED_WITH_ITS_OWN_PROCESSOR
        refused |= REFUSED_WITH_DYNAMIC_RESOLUTION if is_dynamic else {}
    return next((reason for reason, names in refused.items() if architecture in names), None)
