"""Cuts a video into frames or pairs of frames, for towers that encode each on its own.

Timestamps and positions are in the layout, so a frame's embeddings depend on its pixels alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem
from vllm.multimodal.media import MediaWithBytes

from raypool.encoders.vllm.processor.tiles import Tile, tile_of
from raypool.errors import BadRequestError

KEPT_ROWS = "raypool_kept_rows"
"""The field of a frame's item that says which rows of the tower's output to keep: start, count."""
_PIXELS, _GRID, _COUNT = "pixel_values_videos", "video_grid_thw", "video_num_patches"
_SECONDS, _MOST_POSITIONS_A_SECOND = "second_per_grid_ts", 25
_QWEN = (
    *("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"),
    *("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"),
    *("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
    *("Qwen2_5OmniThinkerForConditionalGeneration", "Qwen3OmniMoeThinkerForConditionalGeneration"),
)
_INTERNVL = "InternVLForConditionalGeneration"
_ONEVISION = "LlavaOnevisionForConditionalGeneration"


def splits_video(model: ModelConfig) -> bool:
    return model.architecture in (*_QWEN, _INTERNVL, _ONEVISION)


def with_enough_frames(video: MediaWithBytes, model: ModelConfig) -> Any:
    """Repeat the frame of a one-frame video, for Qwen.

    Qwen's processors fill up the last pair by repeating a frame, but may refuse a lone frame.
    """
    frames, metadata = video.media
    if len(frames) > 1 or model.architecture not in _QWEN:
        return video
    twice = {"frames_indices": [*metadata["frames_indices"]] * 2, "do_sample_frames": False}
    return frames[[0, 0]], metadata | twice


def split_video(item: MultiModalKwargsItem, cost: int, model: ModelConfig) -> list[Tile]:
    """Cut a video into tiles of one or two frames. Returns `[]` if the video stays whole."""
    if _PIXELS not in item or not splits_video(model):
        return []
    pixels = item[_PIXELS].data
    count = int(item[_GRID].data[0]) if model.architecture in _QWEN else len(pixels)
    each, rest = divmod(cost, count)
    if count < 2 or rest != (model.architecture == _ONEVISION):
        return []
    frames = [frame.clone() for frame in pixels.chunk(count)]

    def tile(frame: torch.Tensor, rows: int, others: dict[str, MultiModalFieldElem]) -> Tile:
        return tile_of({_PIXELS: replace(item[_PIXELS], data=frame), **others}, rows)

    if model.architecture == _ONEVISION:  # its tower ends every video with one constant embedding
        tiles = [tile(frame, each, _keeping(0, each)) for frame in frames]
        return [*tiles, tile(torch.zeros_like(frames[0]), 1, _keeping(each, 1))]
    name = _GRID if model.architecture in _QWEN else _COUNT
    (one := item[name].data.clone()).view(-1)[0] = 1
    others = {name: replace(item[name], data=one)}
    if model.architecture == _INTERNVL:
        others["video_token_id"] = item["video_token_id"]
    return [tile(frame, each, others) for frame in frames]


def join_video(
    frames: Sequence[MultiModalKwargsItem], metadata: MultiModalKwargsItem
) -> MultiModalKwargsItem:
    """Undo `split_video`. `metadata` comes from the layout, and has every field but the pixels."""
    frames = frames[:-1] if KEPT_ROWS in frames[-1] else frames
    pixels = torch.cat([frame[_PIXELS].data for frame in frames])
    return MultiModalKwargsItem({**metadata, _PIXELS: replace(frames[0][_PIXELS], data=pixels)})


def as_image(item: MultiModalKwargsItem, model: ModelConfig) -> MultiModalKwargsItem:
    """Relabel a Qwen frame pair as an image, so that it shares the images' batches and graphs.

    Qwen's tower treats the two alike. Any other item is returned as it is.
    """
    if model.architecture in _QWEN and _GRID in item and item[_GRID].data[0] == 1:
        return MultiModalKwargsItem({"pixel_values": item[_PIXELS], "image_grid_thw": item[_GRID]})
    return item


def check_times(videos: Sequence[MultiModalKwargsItem], model: ModelConfig) -> None:
    """Raise if a prompt's videos last longer than the model has positions for.

    Qwen2.5 derives a frame's position from its time, and a position beyond the model's table would
    crash the engine.
    """
    config = getattr(model.hf_config, "thinker_config", model.hf_config)
    steps = [
        (int(video[_GRID].data[0]) - 1) * float(video[_SECONDS].data)
        for video in videos
        if _SECONDS in video
    ]
    if not steps:
        return
    per_second = getattr(config.vision_config, "tokens_per_second", _MOST_POSITIONS_A_SECOND)
    # vLLM's table has positions for four contexts, and the prompt's tokens may fill one context.
    limit_s = 3 * model.hf_text_config.max_position_embeddings / per_second
    if not (all(step >= 0 for step in steps) and sum(steps) <= limit_s):
        cause = f"the model has positions for {limit_s:,.0f} s"
        raise BadRequestError(f"the prompt's videos span {sum(steps):,.0f} s, but {cause}")


def _keeping(first: int, count: int) -> dict[str, MultiModalFieldElem]:
    field = MultiModalBatchedField(keep_on_cpu=True)
    return {KEPT_ROWS: MultiModalFieldElem(torch.tensor([first, count]), field)}
