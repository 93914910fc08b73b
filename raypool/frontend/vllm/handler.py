"""The base of the classes that extend one of vLLM's handlers to take the pool's request path."""

from raypool.frontend.path import RequestPath
from raypool.frontend.vllm.prompts import Prompts
from raypool.vllm_compat import private


class PoolHandler:
    """List it after vLLM's class, or Python may refuse to change the class of vLLM's object."""

    _prompts: Prompts
    _path: RequestPath

    @classmethod
    def install(cls, handler: object, prompts: Prompts, path: RequestPath) -> None:
        """Give this class's methods to a handler that vLLM has built."""
        extended = private.extend(handler, cls)
        extended._prompts, extended._path = prompts, path
