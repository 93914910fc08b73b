"""Each call of a `Client`, as the HTTP requests that it makes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from raypool_client.transport import PoolError, Request, Steps

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
_LISTS = {"image": "images", "video": "videos", "audio": "audio", "document": "documents"}


def chat(messages: Messages, **params: Any) -> Steps[Json]:
    """The response of /v1/chat/completions. An image's `url` may also be bytes or a `Path`."""
    if params.get("stream"):
        raise ValueError("chat returns whole answers; stream with OpenAI's client")
    return (yield Request("/v1/chat/completions", {"messages": messages, **params}))


def render(messages: Messages, **params: Any) -> Steps[Json]:
    """The `token_ids` of a chat's prompt, and the `features` that describe its media."""
    return (yield Request("/v1/chat/completions/render", {"messages": messages, **params}))


def generate(
    token_ids: Sequence[int],
    features: Mapping[str, Any] | None = None,
    *,
    model: str | None = None,
    cache_salt: str | None = None,
    **sampling_params: Any,
) -> Steps[Json]:
    """Continue a prompt of token ids. `features` are those from `render`, if it has media.

    The media's tensors are sent only if the pool no longer has the media.
    """
    body = {"token_ids": token_ids, "sampling_params": sampling_params}
    body |= {name: v for name, v in {"model": model, "cache_salt": cache_salt}.items() if v}
    if features and features.get("kwargs_data"):
        keys = {name: value for name, value in features.items() if name != "kwargs_data"}
        try:
            return (yield Request("/inference/v1/generate", {**body, "features": keys}))
        except PoolError as error:
            if error.param != "features.kwargs_data":
                raise
    return (yield Request("/inference/v1/generate", {**body, "features": features}))


def encode(items: Any, *, modality: str = "image", return_rows: bool = False) -> Steps[list[Json]]:
    """Encode one item or a list of items into the cache, and return the entries of /v1/encode."""
    if modality not in _LISTS:
        raise ValueError(f"modality must be one of {', '.join(_LISTS)}; got {modality!r}")
    listed = items if isinstance(items, list | tuple) else [items]
    body = {_LISTS[modality]: listed, "return_rows": return_rows}
    return (yield Request("/v1/encode", body))["data"]


def stats() -> Steps[Json]:
    return (yield Request("/v1/pool", method="GET"))


def reset_cache() -> Steps[None]:
    yield Request("/v1/pool/reset_cache")


def pause(mode: str = "abort", clear_cache: bool = True) -> Steps[None]:
    """Pause generation. `mode` aborts, waits for, or keeps the running requests."""
    yield Request("/pause", query={"mode": mode, "clear_cache": clear_cache})


def resume() -> Steps[None]:
    yield Request("/resume")


def is_paused() -> Steps[bool]:
    """Whether any engine is paused or asleep."""
    return (yield Request("/is_paused", method="GET"))["is_paused"]


def sleep(level: int = 1, mode: str = "abort") -> Steps[None]:
    """Pause, and free GPU memory. Level 1 moves the weights to the host, and 2 drops them."""
    yield Request("/sleep", query={"level": level, "mode": mode})


def wake_up(tags: Sequence[str] | None = None) -> Steps[None]:
    """Restore `weights`, `kv_cache` or both."""
    yield Request("/wake_up", query={"tags": tags} if tags else None)


def release_kv_cache_memory() -> Steps[None]:
    yield Request("/release_kv_cache_memory")


def get_world_size(include_dp: bool = True) -> Steps[int]:
    """The number of workers that a call reaches, or without `include_dp`, of one engine."""
    query = {"include_dp": include_dp}
    return (yield Request("/get_world_size", query=query, method="GET"))["world_size"]


def collective_rpc(
    method: str,
    timeout: float | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Steps[list[Any]]:
    """Call a method of vLLM's workers. The results are in rank order.

    A `Path` among the arguments names a file or a folder on the pool's nodes.
    """
    body: Json = {"method": method, "timeout": timeout, "args": [*map(_named, args)]}
    body["kwargs"] = {name: _named(value) for name, value in (kwargs or {}).items()}
    answer = yield Request("/collective_rpc", body)
    return answer["results"] if answer else []


def init_weight_transfer_engine(init_info: Mapping[str, Any]) -> Steps[None]:
    yield Request("/init_weight_transfer_engine", {"init_info": init_info})


def shutdown_weight_transfer_engine() -> Steps[None]:
    yield Request("/shutdown_weight_transfer_engine")


def start_weight_update() -> Steps[None]:
    yield Request("/start_weight_update")


def update_weights(update_info: Any) -> Steps[None]:
    """Load new weights. `update_info` is the transport's fields, or a list of them by rank."""
    yield Request("/update_weights", {"update_info": update_info})


def finish_weight_update(weight_version: str | None = None) -> Steps[None]:
    """Finish the update. Returns once the encoders have the new tower and caches are clear."""
    yield Request("/finish_weight_update", {"weight_version": weight_version})


def get_weight_version() -> Steps[str]:
    return (yield Request("/weight_info", method="GET"))["weight_version"]


def update_weight_version(new_version: str) -> Steps[None]:
    yield Request("/update_weight_version", {"new_version": new_version})


def reset_prefix_cache(reset_running_requests: bool = False) -> Steps[bool]:
    query = {"reset_running_requests": reset_running_requests}
    return (yield Request("/reset_prefix_cache", query=query))["success"]


def reset_mm_cache() -> Steps[None]:
    yield Request("/reset_mm_cache")


def reset_encoder_cache() -> Steps[None]:
    yield Request("/reset_encoder_cache")


def load_lora_adapter(
    lora_name: str, lora_path: "str | os.PathLike[str]", load_inplace: bool = False
) -> Steps[None]:
    """Load an adapter from this path on the pool's nodes. A request can then name it as `model`."""
    body = {"lora_name": lora_name, "lora_path": _named(lora_path), "load_inplace": load_inplace}
    yield Request("/v1/load_lora_adapter", body)


def unload_lora_adapter(lora_name: str) -> Steps[None]:
    yield Request("/v1/unload_lora_adapter", {"lora_name": lora_name})


def _named(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
