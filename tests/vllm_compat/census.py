"""The state of every multimodal architecture in vLLM's registry.

`python -m tests.vllm_compat.census` writes it into docs/models.md. The architectures that start-up
refuses by name are in raypool/vllm_compat/architectures.py.
"""

import re

from raypool.vllm_compat import architectures, support
from tests.support.servers import ROOT, SMOLVLM, SMOLVLM2

# Each with the checkpoint that the tests compare with stock vLLM.
COMPARED = {
    "ColQwen3": "late_interaction",
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4ForConditionalGeneration": "gemma4",
    "Glm4vForConditionalGeneration": "glm4v",
    "GlmOcrForConditionalGeneration": "glm_ocr",
    "H2OVLChatModel": "h2ovl",
    "Idefics3ForConditionalGeneration": SMOLVLM,
    "InternVLForConditionalGeneration": "internvl",
    "LightOnOCRForConditionalGeneration": "lighton_ocr",
    "LlavaForConditionalGeneration": "llava",
    "LlavaNextForConditionalGeneration": "llava_next",
    "LlavaOnevisionForConditionalGeneration": "llava_onevision",
    "Mistral3ForConditionalGeneration": "mistral3",
    "PaddleOCRVLForConditionalGeneration": "paddleocr_vl",
    "Qwen2AudioForConditionalGeneration": "qwen2_audio",
    "Qwen2_5OmniThinkerForConditionalGeneration": "qwen2_5_omni",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Qwen3OmniMoeThinkerForConditionalGeneration": "qwen3_omni",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "SmolVLMForConditionalGeneration": SMOLVLM2,
}
NOT_COMPARED = """
    Alpamayo2Edge Alpamayo2Super AudioFlamingo3ForConditionalGeneration
    BagelForConditionalGeneration BailingMoeV3VLForConditionalGeneration
    BeeForConditionalGeneration Blip2ForConditionalGeneration
    Cohere2VisionForConditionalGeneration CohereCompassForConditionalGeneration
    Cosmos3EdgeForConditionalGeneration Cosmos3ForConditionalGeneration DeepseekOCR2ForCausalLM
    DeepseekOCRForCausalLM DeepseekV41ForCausalLM DeepseekVLV2ForCausalLM
    Dots3NoteForCausalLM DotsOCRForCausalLM
    Eagle2_5_VLForConditionalGeneration Ernie4_5_VLMoeForConditionalGeneration
    Exaone4_5_ForConditionalGeneration FunAudioChatForConditionalGeneration
    Gemma3nForConditionalGeneration Gemma4ForSlotDecision Gemma4UnifiedForConditionalGeneration
    GLM4VForCausalLM Glm4vMoeForConditionalGeneration GlmAsrForConditionalGeneration
    Granite4VisionForConditionalGeneration GraniteSpeechForConditionalGeneration
    GraniteSpeechPlusForConditionalGeneration HCXVisionV2ForCausalLM HfMoondream
    HYV4FlashVLForConditionalGeneration HYV4VLForConditionalGeneration
    InternS1ForConditionalGeneration InternS1ProForConditionalGeneration
    InternS2MobiusForConditionalGeneration InternS2PreviewForConditionalGeneration
    InternVLChatModel IsaacForConditionalGeneration KananaVForConditionalGeneration
    KimiK25ForConditionalGeneration KimiK31ForConditionalGeneration
    KimiK3ForConditionalGeneration KimiVLForConditionalGeneration Lfm2VlForConditionalGeneration
    Lfm3AudioForConditionalGeneration Lfm3OmniForConditionalGeneration
    Lfm3VlForConditionalGeneration Llama4ForConditionalGeneration Llama_Nemotron_Nano_VL
    LlavaNextVideoForConditionalGeneration MiDashengLMModel MiMoV2OmniForCausalLM MiniCPMO
    MiniCPMOcrForConditionalGeneration MiniCPMV MiniCPMV4_6ForConditionalGeneration
    MiniCPMV4_7ForConditionalGeneration Molmo2ForConditionalGeneration
    Molmo3ForConditionalGeneration MolmoForCausalLM Moondream3ForCausalLM
    MoonshotKimiaForCausalLM MossAudioModel MuseGlimmerForCausalLM
    MuseGlimmerForConditionalGeneration Nemotron3_5TranscribeForConditionalGeneration
    Nemotron4ForConditionalGeneration NVLM_D OpenCUAForConditionalGeneration
    OpenVLAForActionPrediction Ovis Ovis2_5 Ovis2_6_MoeForCausalLM Ovis2_6ForCausalLM
    PaliGemmaForConditionalGeneration Phi3VForCausalLM Phi4ForCausalLMV Phi4MMForCausalLM
    PixtralForConditionalGeneration QianfanOCRForConditionalGeneration
    Qwen2VLForConditionalGeneration Qwen3_5ForSlotDecision Qwen3ASRForConditionalGeneration
    Qwen3ASRRealtimeGeneration
    Qwen4ExpForConditionalGeneration Qwen4MoeForConditionalGeneration
    RadioMBartPrefixForCausalLM RForConditionalGeneration SkyworkR1VChatModel
    Step3p7ForConditionalGeneration Step3VLForConditionalGeneration
    Step5ForConditionalGeneration StepVLForConditionalGeneration UltravoxModel
    UnlimitedOCRForCausalLM VoxtralForConditionalGeneration VoxtralRealtimeGeneration
"""
POOLING_NOT_COMPARED = """
    ColPaliForRetrieval ColQwen3_5 ColUltraVBertForRetrieval D3ForSequenceClassification
    EmbeddingGemma2Model JinaVLForRanking KananaVDecideModel
    LlamaNemotronVLForSequenceClassification LlamaNemotronVLModel OmniEVIEBackbone
    OpsColQwen3Model Qwen3ASRForcedAlignerForTokenClassification Qwen3VLNemotronEmbedModel
    ShieldGemma2ForImageClassification UltraVBertModel
"""
CROSS_ATTENTION = """
    CanaryForConditionalGeneration CohereAsrForConditionalGeneration
    CohereAsrV2ForConditionalGeneration HybridAsrForConditionalGeneration
    NemotronParseForConditionalGeneration WhisperForConditionalGeneration
"""
TRANSFORMERS_BACKEND = """
    AriaForConditionalGeneration Emu3ForConditionalGeneration
    GraniteDoclingForConditionalGeneration HunYuanVLForConditionalGeneration
    OmniASRForConditionalGeneration TransformersMultiModalForCausalLM
    TransformersMultiModalEmbeddingModel TransformersMultiModalForSequenceClassification
    TransformersMultiModalForTranscription TransformersMultiModalMoEForCausalLM
    VibeVoiceAsrForConditionalGeneration
"""

REFUSED = {
    support.CROSS_ATTENTION: CROSS_ATTENTION.split(),
    support.TRANSFORMERS_BACKEND: TRANSFORMERS_BACKEND.split(),
    **architectures.REFUSED_WITH_ANY_BACKEND,
    **architectures.REFUSED_WITH_ITS_OWN_PROCESSOR,
    **architectures.REFUSED_WITH_DYNAMIC_RESOLUTION,
}
PAGE = ROOT / "docs" / "models.md"


def page():
    """models.md, with its table of architectures made anew."""
    conditions = dict.fromkeys(
        architectures.REFUSED_WITH_ITS_OWN_PROCESSOR, " on the `vllm` backend"
    )
    conditions |= dict.fromkeys(architectures.REFUSED_WITH_DYNAMIC_RESOLUTION, " with some configs")
    states = {"**Compared** with stock vLLM.": COMPARED}
    states |= {f"**Refused**{conditions.get(why, '')}: {why}.": REFUSED[why] for why in REFUSED}
    states |= {"**Not compared.** Run `raypool check`.": NOT_COMPARED.split()}
    pooling = "**Not compared,** and a [pooling model](retrieval.md). Run `raypool check`."
    states[pooling] = POOLING_NOT_COMPARED.split()
    table = "| state | architectures |\n|---|---|\n"
    for state, names in states.items():
        short = (name.replace("ForConditionalGeneration", "…") for name in names)
        table += f"| {state} | {', '.join(f'`{name}`' for name in short)} |\n"
    return re.sub(r"\| state \| architectures \|\n(\|.*\n)*", table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
