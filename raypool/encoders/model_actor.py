"""What the actors that load vLLM do at start-up, before they know the model."""

from importlib import import_module

from raypool.config import Config
from raypool.encoders.registry import backend_class, resolve
from raypool.errors import StartupError
from raypool.protocol.pool import ResolvedModel
from raypool.runtime.actor import Actor
from raypool.storage.model_files import check_files


class ModelActor(Actor):
    """The base of the actors that read the model: preprocessors, encoders and engines."""

    async def import_early(self, config: Config) -> None:
        """Import what `start` will need, while another actor reads the model."""
        await self._on_thread(backend_class, config)

    async def resolve(self, config: Config) -> ResolvedModel:
        return await self._on_thread(resolve, config)

    async def check_model(self, resolved: ResolvedModel, with_weights: bool) -> None:
        """Check the model's files, as other weights would give other answers for the same keys."""
        await self._on_thread(check_files, resolved, with_weights)

    async def check_gpu(self) -> None:
        """Raise if this process sees no GPU. vLLM would fall back on the very slow CPU kernels."""
        torch = await self._on_thread(import_module, "torch")
        if not torch.cuda.device_count():
            raise StartupError(
                "it was placed on a GPU, but its process sees none. "
                "Check `nvidia-smi` in that node's container"
            )

    async def has_exclusive_gpu(self) -> bool:
        from raypool.vllm_compat.gpus import has_exclusive_gpu

        return await self._on_thread(has_exclusive_gpu)
