"""What the actors that load vLLM do at start-up, before they know the model."""

from importlib import import_module

from raypool.config import Config
from raypool.encoders.registry import resolve
from raypool.rpc.actor import Actor
from raypool.types import Resolved


class Worker(Actor):
    async def preload(self, module: str) -> None:
        """Import a library now, while another actor reads the model."""
        await self._on_thread(import_module, module)

    async def resolve(self, config: Config) -> Resolved:
        return await self._on_thread(resolve, config)
