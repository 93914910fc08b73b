"""The mixin that puts one of vLLM's handlers on the pool's request path."""

from raypool.frontend.path import RequestPath
from raypool.frontend.vllm.prompts import Prompts
from raypool.vllm_compat import private


class OnPath:
    """Gives a subclass of one of vLLM's handlers the pool's prompts and request path.

    List it after vLLM's class, or Python may refuse to change the class of vLLM's object.
    """

    _prompts: Prompts
    _path: RequestPath

    @classmethod
    def install(cls, handler: object, prompts: Prompts, path: RequestPath) -> None:
        """Give this class's methods to a handler that vLLM has built."""
        extended = private.extend(handler, cls)
        extended._prompts, extended._path = prompts, path
