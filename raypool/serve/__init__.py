"""The HTTP front end, as a Ray Serve application."""

from raypool.serve.app import build_app

__all__ = ["build_app"]
