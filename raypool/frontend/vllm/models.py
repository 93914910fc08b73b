"""vLLM's list of models, with the pool's adapters in place of one process's own."""

from typing import TYPE_CHECKING, Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.lora.request import LoRARequest

from raypool.vllm_compat import private
from raypool.vllm_compat.args import lora_request

if TYPE_CHECKING:
    from raypool.frontend.pool_client import Link


class PoolModels(OpenAIServingModels):
    _link: "Link"

    @classmethod
    def install(cls, models: OpenAIServingModels, link: "Link") -> None:
        private.extend(models, cls)._link = link

    @property
    def lora_requests(self) -> dict[str, LoRARequest]:
        return {adapter.name: lora_request(adapter) for adapter in self._link.roster.adapters}

    async def show_available_models(self) -> Any:
        await self._link.sync()
        return await super().show_available_models()

    async def load_lora_adapter(self, request: Any, base_model_name: str | None = None) -> str:
        await self.engine_client.load_lora_adapter(
            request.lora_name, request.lora_path, request.load_inplace, request.is_3d_lora_weight
        )
        return f"Success: LoRA adapter '{request.lora_name}' added successfully."

    async def unload_lora_adapter(self, request: Any) -> str:
        await self.engine_client.unload_lora_adapter(request.lora_name)
        return f"Success: LoRA adapter '{request.lora_name}' removed successfully."
