"""The paced model's class, which both servers load through `--model-class-overrides`."""

from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

from raypool.bench.paced import Pace
from raypool.bench.paced_gpu import OnGpu, PacedGpu


class PacedQwen(Qwen3VLForConditionalGeneration):
    """A Qwen3-VL whose tower and language model only take a simulated GPU's time."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "model") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        folder = Path(vllm_config.model_config.model)
        pace, is_encoder = Pace.read(folder), vllm_config.is_mm_encoder_only
        is_in_pool = is_encoder or vllm_config.ec_transfer_config is not None
        shared_in = folder if is_in_pool and not pace.machine.encoder_gpus else None
        self._shape = pace.shape
        self._gpu = PacedGpu(
            pace.machine.slowdown, shared_in, "encoder" if is_encoder else "engine"
        )
        self._gpu.install()
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._hidden_states = torch.zeros(1, self.visual_dim).expand(step_tokens, -1)
        self.deepstack_input_embeds: list[torch.Tensor] = []  # which a GPU would hold

    def embed_multimodal(self, **inputs: Any) -> tuple[torch.Tensor, ...]:
        merged = self.config.vision_config.spatial_merge_size**2
        tokens = (inputs["image_grid_thw"].prod(-1) // merged).tolist()
        self._gpu.upload(inputs["pixel_values"])
        self._gpu.compute(sum(map(self._shape.tower_s, tokens)))
        return tuple(OnGpu.empty(each, self.visual_dim + self.multiscale_dim) for each in tokens)

    def embed_input_ids(
        self,
        input_ids: torch.Tensor,
        multimodal_embeddings: Any = None,
        *,
        is_multimodal: Any = None,
    ) -> torch.Tensor:
        return OnGpu.empty(len(input_ids), self.visual_dim)

    def forward(self, input_ids: Any, positions: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self._gpu.compute(self._shape.step_s(tokens := positions.shape[-1]))
        return self._hidden_states[:tokens]
