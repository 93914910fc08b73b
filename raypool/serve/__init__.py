"""The HTTP front end: as a Ray Serve application, and as the listeners of `raypool serve`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypool.serve.app import build_app

__all__ = ["build_app"]


def __getattr__(name: str) -> Any:
    """Late, so that a listener and its supervisor do not import Ray Serve."""
    if name != "build_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raypool.serve.app import build_app

    return build_app
