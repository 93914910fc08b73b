"""Builds the towers that are measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, Qwen3VLVisionConfig, vision_utils

from raypool.device.graph_runner import GraphRunner, default_device
from raypool.encoders.transformers_backend import TransformersBackend
from raypool.errors import GraphError


@dataclass(frozen=True)
class Subject:
    """A tower to measure, at one size of image."""

    name: str
    tower: torch.nn.Module
    """Maps `[images, *tile_shape]` to `[images, rows, width]`."""
    tile_shape: tuple[int, ...]
    dtype: torch.dtype
    batch_sizes: Sequence[int] | None = None
    """The buckets, counted in images. `None` means the graph runner's defaults."""
    stock: Callable[[Tensor], Tensor] | None = None
    """Computes the same embeddings as transformers' users would, if `tower` does it differently."""

    def images(self, count: int) -> Tensor:
        """Noise in the range of normalized pixels, on the device."""
        noise = torch.rand(count, *self.tile_shape, device=default_device())
        return (2 * noise - 1).to(self.dtype)

    def graphed(self, batch_sizes: Sequence[int] | None) -> GraphRunner:
        cost = self.tower(self.images(1)).shape[1]
        buckets = batch_sizes and [images * cost for images in batch_sizes]
        runner = GraphRunner(self.tower, self.tile_shape, buckets=buckets, dtype=self.dtype)
        if not runner.buckets:
            raise GraphError(f"no graphs: {runner.status.eager_reason}")
        return runner


def pretrained(model: str, dtype: str) -> Subject:
    """Load a model that the `transformers` backend can run."""
    backend = TransformersBackend(model, dtype=dtype)
    backend.buckets = ()
    backend.build(model)
    return Subject("one tile", backend.tower, backend.tile_shape, getattr(torch, dtype))


def random_qwen(
    shape: dict[str, Any], sizes: Mapping[tuple[int, int], Sequence[int]], dtype: torch.dtype
) -> list[Subject]:
    """Build Qwen3-VL's tower with random weights. `sizes` maps image sizes to their buckets."""
    with default_device():
        vision = AutoModel.from_config(Qwen3VLVisionConfig(**shape), dtype=dtype).eval()
    towers = {size: _Qwen(vision, *size) for size in sizes}
    return [
        Subject("{}x{}".format(*size), tower, tower.tile_shape, dtype, sizes[size], tower.stock)
        for size, tower in towers.items()
    ]


class _Qwen(torch.nn.Module):
    """Qwen3-VL's tower for images of one size, so that each is a tile for the graph runner.

    The tower normally reads each image's size back from the device, which a graph cannot capture.
    So this class passes it precomputed positions, and keeps the images' boundaries on the host.
    """

    def __init__(self, vision: Any, width: int, height: int) -> None:
        super().__init__()
        self.vision, config = vision, vision.config
        patch, merge = config.patch_size, config.spatial_merge_size
        self._grid = torch.tensor([[1, height // patch, width // patch]], device=vision.device)
        self.tile_shape = int(self._grid.prod()), 3 * config.temporal_patch_size * patch**2
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            self._grid,
            vision.num_grid_per_side,
            vision.interpolation_mode,
            vision.interpolation_align_corners,
            merge,
        )
        self._positions = {
            "interp_indices": indices,
            "interp_weights": weights,
            "position_ids": vision_utils.get_vision_position_ids(self._grid, merge),
        }

    def forward(self, tiles: Tensor) -> Tensor:
        images, patches, _ = tiles.shape
        positions = {name: each.repeat(images, 1) for name, each in self._positions.items()}
        return self._rows(tiles, cu_seqlens=torch.arange(images + 1) * patches, **positions)

    def stock(self, tiles: Tensor) -> Tensor:
        return self._rows(tiles)

    def _rows(self, tiles: Tensor, **ready: Tensor) -> Tensor:
        output = self.vision(tiles.flatten(0, 1), self._grid.expand(len(tiles), 3), **ready)
        # As in vLLM, the deepstack features are concatenated to the last layer's output.
        rows = torch.cat([output.pooler_output, *output.deepstack_features], dim=1)
        return rows.unflatten(0, (len(tiles), -1))
