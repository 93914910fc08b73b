"""What the actors that load vLLM do at start-up, before they know the model."""

from raypool.config import Config
from raypool.encoders.registry import backend_class, resolve
from raypool.rpc.actor import Actor
from raypool.types import Resolved


class Worker(Actor):
    async def import_early(self, config: Config) -> None:
        """Import what `start` will need, while another actor reads the model."""
        await self._on_thread(backend_class, config)

    async def resolve(self, config: Config) -> Resolved:
        return await self._on_thread(resolve, config)
