"""The Ray Serve application, for `serve deploy` and KubeRay."""

from raypool.serve.app import build_app, build_pool

__all__ = ["build_app", "build_pool"]
