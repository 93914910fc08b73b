"""A pool of Ray vision encoders with one cluster-wide cache, in front of vLLM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypool.client import Client
    from raypool.config import Config
    from raypool.device.graph_runner import GraphRunner
    from raypool.encoders.base import EncoderBackend, Packed, Preprocessed
    from raypool.errors import BadRequestError, ConfigError, RaypoolError
    from raypool.media.decode import Media, load_image
    from raypool.media.embeddings import embeddings_to_uri
    from raypool.pool import Pool
    from raypool.results import EncodedImage, Generated, Pooled, Ranking, Rendered, Scores

__all__ = [
    "BadRequestError",
    "Client",
    "Config",
    "ConfigError",
    "EncodedImage",
    "EncoderBackend",
    "Generated",
    "GraphRunner",
    "Media",
    "Packed",
    "Pool",
    "Pooled",
    "Preprocessed",
    "Ranking",
    "RaypoolError",
    "Rendered",
    "Scores",
    "embeddings_to_uri",
    "load_image",
]

# Imported on first use: vLLM loads this package in each of its processes, and light actors such as
# the router should never pay for torch.
_MODULES = {
    "BadRequestError": "errors",
    "Client": "client",
    "Config": "config",
    "ConfigError": "errors",
    "EncodedImage": "results",
    "EncoderBackend": "encoders.base",
    "Generated": "results",
    "GraphRunner": "device.graph_runner",
    "Media": "media.decode",
    "Packed": "encoders.base",
    "Pool": "pool",
    "Pooled": "results",
    "Preprocessed": "encoders.base",
    "Ranking": "results",
    "RaypoolError": "errors",
    "Rendered": "results",
    "Scores": "results",
    "embeddings_to_uri": "media.embeddings",
    "load_image": "media.decode",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'raypool' has no attribute {name!r}")
    return getattr(import_module(f"raypool.{_MODULES[name]}"), name)
