"""An HTTP client for a raypool server. It needs neither vLLM nor torch nor Ray."""

from raypool_client.client import Client
from raypool_client.transport import PoolError

__all__ = ["Client", "PoolError"]
