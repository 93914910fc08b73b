"""Every private name of vLLM's that raypool uses, and every patch of vLLM or of torch under it.

vLLM may change these in any release. tests/vllm_compat/test_private.py fails when one has changed,
and when another module uses one. Each of vLLM's processes loads this module, so it imports late.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

# In a front end


def extend(instance: object, subclass: type[T]) -> T:
    """Give an object that vLLM has built the methods of a subclass of ours.

    vLLM picks the classes of its renderer and handlers itself, and has no hook for another.
    """
    built = type(instance)
    # vLLM's render fingerprint names a renderer by its module.
    instance.__class__ = type(built.__name__, (subclass, built), {"__module__": built.__module__})
    assert isinstance(instance, subclass)
    return instance


def replace_media_processing(
    renderer: Any, process: Callable[[list[int], Any], Awaitable[Any]]
) -> None:
    """Have the renderer call `process` with a prompt's tokens and its `multi_modal_data`."""
    renderer._process_multimodal_async = lambda tokens, data, **_: process(tokens, data)


def share_data_parser(render_handler: Any, parser: Any) -> None:
    """Or the handler's first request would build a processor of its own, on the event loop."""
    render_handler._placeholder_metadata_parser = parser


def connector_reuses_token_ids(args: Any) -> bool:
    """Whether these options name a KV connector, beside which vLLM takes a prompt's token ids."""
    from vllm.renderers.online_renderer import _has_prompt_token_id_reuse_connector

    return _has_prompt_token_id_reuse_connector(SimpleNamespace(config=args))


def check_prompt_length(input_processor: Any, length: int) -> None:
    input_processor._validate_prompt_len(length, "decoder")


def renumbered(processor: Any, update: Any, index: int) -> Any:
    """An image's prompt update, for the image at this index of a prompt."""
    return processor._recompute_cached_prompt_update(update, index)


def span_of(processor: Any, modality: str, items: Any) -> list[int]:
    """The tokens that the processor puts in a prompt for the one item that it made these of."""
    absent = processor.info.parse_mm_data({modality: [None]})
    ((update, *_),) = processor._get_mm_prompt_updates(absent, {}, items)[modality]
    return [*update.content.full]


def norm_params(model_config: Any) -> tuple[list[float], list[float], float]:
    """The mean, deviation and scale with which the tower normalizes its pixels."""
    from vllm.model_executor.layers.fusion.mm_input_norm import _load_norm_params

    return _load_norm_params(model_config)


# In an engine


def bound_metadata(connector: Any) -> Any:
    """What the scheduler's side of an encoder-cache connector built for this step."""
    return connector._get_connector_metadata()


def encoder_cache_of(query: Any) -> Any:
    """The scheduler's encoder cache manager, from the method of it that a connector is given."""
    return query.__self__


def tower_names(model: Any) -> tuple[str, ...]:
    """The submodules that the model marks as its towers."""
    return model._tower_model_names


def end_weight_update(worker: Any) -> None:
    """Close a transfer that was never finished, after which vLLM would start no other."""
    if worker._weight_update_active:
        worker._end_weight_update(refresh=False)


@contextmanager
def before_layers_are_rebuilt(may_rebuild: Callable[[Any, Any], bool]) -> Iterator[None]:
    """Within this block, a layerwise reload asks before it builds a layer from what was sent.

    The function gets the layer and vLLM's record of it. If it says no, the layer stays as it was.
    """
    from vllm.model_executor.model_loader.reload import layerwise

    rebuild = layerwise._layerwise_process

    def ask_first(layer: Any, info: Any) -> None:
        if may_rebuild(layer, info):
            rebuild(layer, info)
        else:
            layerwise._place_kernel_tensors(layer, info)
            info.reset()

    layerwise._layerwise_process = ask_first
    try:
        yield
    finally:
        layerwise._layerwise_process = rebuild


def read_adapter(lora_manager: Any, request: Any) -> Any:
    """An adapter's checked weights, which the model does not get."""
    return lora_manager._load_adapter(request)


def lora_model_manager(lora_manager: Any) -> Any:
    """The part of a worker's LoRA manager that knows the model's layers."""
    return lora_manager._adapter_manager


def adapter_layer(model_manager: Any, weights: Any, name: str) -> Any:
    """The layer of an adapter that vLLM applies to the model's layer of this name, if any."""
    return model_manager._get_lora_layer_weights(weights, name)


def merge_rows(embeddings: T, rows: Sequence[Any], is_multimodal: Any) -> T:
    from vllm.model_executor.models.utils import _merge_multimodal_embeddings

    return _merge_multimodal_embeddings(embeddings, rows, is_multimodal)


class WithoutFieldsOrUpdates:
    """The abstract methods of `BaseMultiModalProcessor`, for one that never sees an image."""

    def _get_mm_fields_config(self, *_: object) -> Mapping[str, Any]:
        return {}

    def _get_prompt_updates(self, *_: object, **__: object) -> Sequence[Any]:
        return []


def install_kernels(kernels: Iterable[Callable[..., Any]]) -> None:
    """Put them where vLLM looks for its compiled ones."""
    import torch

    for kernel in kernels:
        setattr(torch.ops._C, kernel.__name__, kernel)


# In an encoder


class ReplayHook:
    """Goes before `EncoderCudaGraphManager` among a class's bases, and names its private step."""

    def replay(
        self, inputs: dict[str, Any], bucket: int, path: str, axis_keys: tuple[Hashable, ...]
    ) -> Any:
        """Run one graph on inputs that fit it. `None` makes the manager run them eagerly."""
        return super()._run_budget_graph(inputs, bucket, path, axis_keys)  # type: ignore[misc]

    def _run_budget_graph(
        self,
        mm_kwargs: dict[str, Any],
        token_budget: int,
        path: str = "default",
        axis_keys: tuple[Hashable, ...] = (),
    ) -> Any:
        return self.replay(mm_kwargs, token_budget, path, axis_keys)


@contextmanager
def one_process_group() -> Iterator[None]:
    """Within this block, every group that vLLM asks torch for is the world's."""
    import torch

    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda *_, **__: torch.distributed.group.WORLD
    try:
        yield
    finally:
        torch.distributed.new_group = new_group
