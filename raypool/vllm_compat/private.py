"""Every private name of vLLM's that raypool uses, and every patch of vLLM or of torch under it.

vLLM may change these in any release. tests/vllm_compat/test_private.py fails when a name has
changed, or when another module uses a private name. Each of vLLM's processes loads this module, so
it imports vLLM and torch only inside functions.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

# In a front end


def extend(instance: object, subclass: type[T]) -> T:
    """Give an object that vLLM has built the methods of one of raypool's subclasses.

    vLLM picks the classes of its renderer and handlers itself, and has no hook to replace them.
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


def replace_blocking_media_processing(
    renderer: Any, process: Callable[[list[int], Mapping[str, Sequence[str]]], Any]
) -> None:
    """Have the renderer's blocking methods call `process` with a prompt's tokens and its uuids."""
    renderer._process_multimodal = lambda tokens, _data, mm_uuids, **_: process(tokens, mm_uuids)


def share_data_parser(render_handler: Any, parser: Any) -> None:
    """Give the handler a parser, or its first request would build a processor on the event loop."""
    render_handler._placeholder_metadata_parser = parser


def connector_reuses_token_ids(args: Any) -> bool:
    """Whether these options name a KV connector with which vLLM accepts a prompt's token ids."""
    from vllm.renderers.online_renderer import _has_prompt_token_id_reuse_connector

    return _has_prompt_token_id_reuse_connector(SimpleNamespace(config=args))


def check_prompt_length(input_processor: Any, length: int) -> None:
    input_processor._validate_prompt_len(length, "decoder")


def renumbered(processor: Any, update: Any, index: int) -> Any:
    """Return a copy of an item's prompt update, for the item at this index of a prompt."""
    return processor._recompute_cached_prompt_update(update, index)


def span_of(processor: Any, modality: str, items: Any) -> list[int]:
    """Return the tokens that the processor puts in a prompt for one item, given its tensors."""
    absent = processor.info.parse_mm_data({modality: [None]})
    ((update, *_),) = processor._get_mm_prompt_updates(absent, {}, items)[modality]
    return [*update.content.full]


def always_use_cache(processor: Any) -> None:
    """Have a processor use its cache even for a prompt with many images, as most do."""
    from vllm.multimodal.processing import BaseMultiModalProcessor

    usual = BaseMultiModalProcessor._cached_apply_hf_processor
    processor._cached_apply_hf_processor = MethodType(usual, processor)


def image_tokens(hf_processor: Any, sizes: Iterable[tuple[int, int]]) -> list[int]:
    """The tokens for each width and height, by the formula of vLLM's Transformers backend."""
    counts = hf_processor._get_num_multimodal_tokens(image_sizes=[size[::-1] for size in sizes])
    return [*map(int, counts["num_image_tokens"])]


def norm_params(model_config: Any) -> tuple[list[float], list[float], float]:
    """The mean, deviation and scale with which the tower normalizes its pixels."""
    from vllm.model_executor.layers.fusion.mm_input_norm import _load_norm_params

    return _load_norm_params(model_config)


# In an engine


def bound_metadata(connector: Any) -> Any:
    """What the scheduler's side of an encoder-cache connector built for this step."""
    return connector._get_connector_metadata()


def encoder_cache_of(query: Any) -> Any:
    """Return the scheduler's encoder cache manager, from the bound method that a connector gets."""
    return query.__self__


def replace_media_stats(renderer: Any, take: Callable[[], Any]) -> None:
    """Have an engine get its `mm_cache` counts from `take`, and not from its own cache."""
    renderer.stat_mm_cache = take


def keep_media_keys(input_processor: Any) -> None:
    """Have an engine know each item by the key in its prompt, whatever the request's adapter.

    Under `--enable-tower-connector-lora`, vLLM would add any adapter's name to the key, even if the
    adapter leaves the tower alone.
    """
    input_processor._get_mm_identifier = lambda mm_hash, _adapter: mm_hash


def tower_names(model: Any) -> tuple[str, ...]:
    """The submodules that the model marks as its towers."""
    return model._tower_model_names


def end_weight_update(worker: Any) -> None:
    """Close a weight transfer that was never finished, as vLLM would refuse to start another."""
    if worker._weight_update_active:
        worker._end_weight_update(refresh=False)


@contextmanager
def before_layers_are_rebuilt(may_rebuild: Callable[[Any, Any], bool]) -> Iterator[None]:
    """Within this block, a layerwise reload calls `may_rebuild` before it rebuilds a layer.

    `may_rebuild` gets the layer and vLLM's record of what was sent for it. If it returns `False`,
    the layer stays as it was.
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
    """Read and check an adapter's weights, without adding them to the model."""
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
    """Stubs for the abstract methods of a `BaseMultiModalProcessor` that never sees media."""

    def _get_mm_fields_config(self, *_: object) -> Mapping[str, Any]:
        return {}

    def _get_prompt_updates(self, *_: object, **__: object) -> Sequence[Any]:
        return []


def install_kernels(kernels: Iterable[Callable[..., Any]]) -> None:
    """Put the kernels where vLLM looks for its compiled kernels."""
    import torch

    for kernel in kernels:
        setattr(torch.ops._C, kernel.__name__, kernel)


def replace_operator(operator: Callable[..., Any]) -> None:
    """Have vLLM call this function in place of its own operator of that name, if it has one."""
    import torch

    if hasattr(torch.ops.vllm, operator.__name__):
        setattr(torch.ops.vllm, operator.__name__, operator)


# In an encoder


class ReplayHook:
    """A mixin that exposes the private `_run_budget_graph` as `replay`, for subclasses to override.

    It must come before `EncoderCudaGraphManager` among a class's bases.
    """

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
    """Within this block, vLLM gets the world group whenever it asks torch for a new group."""
    import torch

    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda *_, **__: torch.distributed.group.WORLD
    try:
        yield
    finally:
        torch.distributed.new_group = new_group


@contextmanager
def without_pooling_heads() -> Iterator[None]:
    """Within this block, a pooling model loads although its language model is left out.

    ColQwen3 asks that model's first parameter for its dtype, and a reranker builds its classifier
    from that model's head. Here the parameter has no data, and the classifier gets none.
    """
    from vllm.model_executor.models import adapters
    from vllm.model_executor.models.utils import StageMissingLayer

    def parameters(layer: Any, recurse: bool | None = None) -> Iterator[Any]:
        """vLLM's own walks over a model pass `recurse`, and must still find nothing here."""
        return vars(layer)["module"].parameters() if recurse is None else iter(())

    def load_without_classifier(model: Any, weights: Any) -> set[str]:
        if "score" in dict(model.named_children()):
            model.score.to("meta")
        empty = {name for name, weight in model.named_parameters() if weight.is_meta}
        return model._load_pooling_model_weights(weights) | empty

    load = adapters.seq_cls_model_loader
    StageMissingLayer.parameters, adapters.seq_cls_model_loader = (
        parameters,
        load_without_classifier,
    )
    try:
        yield
    finally:
        del StageMissingLayer.parameters
        adapters.seq_cls_model_loader = load
