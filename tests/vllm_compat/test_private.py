"""vLLM's private names. On an upgrade of vLLM, these fail before anything obscure does."""

import ast
import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest
import vllm

from raypool.vllm_compat import private
from raypool.vllm_compat.cpu.platform import KERNELS
from tests.support.private_names import MODULES, foreign_attributes, is_private, private_imports

PRIVATE = "raypool/vllm_compat/private.py"
SIGNATURES = {
    "v1.engine.input_processor:InputProcessor._validate_prompt_len": "self prompt_len prompt_type",
    "v1.engine.input_processor:InputProcessor._get_mm_identifier": "self mm_hash lora_request",
    "multimodal.processing:BaseMultiModalProcessor._recompute_cached_prompt_update": (
        "self cached_update new_item_idx"
    ),
    "multimodal.processing:BaseMultiModalProcessor._get_mm_prompt_updates": (
        "self mm_items hf_processor_mm_kwargs out_mm_kwargs"
    ),
    "multimodal.processing:BaseMultiModalProcessor._cached_apply_hf_processor": (
        "self inputs timing_ctx"
    ),
    "renderers.online_renderer:_has_prompt_token_id_reuse_connector": "renderer",
    "model_executor.layers.fusion.mm_input_norm:_load_norm_params": "model_config",
    "model_executor.models.utils:_merge_multimodal_embeddings": (
        "inputs_embeds multimodal_embeddings is_multimodal"
    ),
    "renderers:BaseRenderer._process_multimodal": (
        "self prompt mm_data mm_uuids mm_processor_kwargs media_io_kwargs skip_mm_cache"
    ),
    "model_executor.models.adapters:seq_cls_model_loader": "model weights",
    "distributed.ec_transfer.ec_connector.base:ECConnectorBase._get_connector_metadata": "self",
    "v1.worker.gpu_worker:Worker._end_weight_update": "self refresh",
    "model_executor.model_loader.reload.layerwise:_layerwise_process": "layer info",
    "model_executor.model_loader.reload.layerwise:_place_kernel_tensors": "layer info",
    "lora.worker_manager:WorkerLoRAManager._load_adapter": "self lora_request",
    "lora.model_manager:LoRAModelManager._get_lora_layer_weights": "self lora_model module_name",
    "v1.worker.encoder_cudagraph:EncoderCudaGraphManager._run_budget_graph": (
        "self mm_kwargs token_budget path axis_keys"
    ),
}
# Where vLLM itself reads what raypool sets or replaces.
USES = {
    "v1.engine.input_processor:InputProcessor": "identifier=self._get_mm_identifier(",
    "multimodal.processing:BaseMultiModalProcessor.apply": "self._cached_apply_hf_processor(",
    "renderers:BaseRenderer._process_tokens_async": "await self._process_multimodal_async(",
    "renderers:BaseRenderer._process_tokens": "self._process_multimodal(",
    "entrypoints.pooling.base.serving:PoolingBaseServing": "io_processor.render_async(request, ",
    "model_executor.models.adapters:as_seq_cls_model": "return seq_cls_model_loader(self, ",
    "model_executor.models.adapters:_create_pooling_model_cls": "def _load_pooling_model_weights(",
    "entrypoints.scale_out.render.serving:ServingRender": "_placeholder_metadata_parser is None",
    "model_executor.models.interfaces:SupportsMultiModal": "self._tower_model_names += ",
    "v1.worker.encoder_cudagraph:EncoderCudaGraphManager": "self._run_budget_graph(",
    "distributed.parallel_state:GroupCoordinator": "torch.distributed.new_group(",
    "entrypoints.scale_out.token_in_token_out.serving:ServingTokens": "self.build_engine_input(",
    "renderers.online_renderer:OnlineRenderer.preprocess_chat": "renderer.render_chat_async(",
    "v1.core.sched.scheduler:Scheduler.__init__": (
        "bind_encoder_cache_query(\n                self.encoder_cache_manager.get_cached_num_"
    ),
    "v1.worker.gpu_worker:Worker._start_weight_update": "if self._weight_update_active:",
    "v1.worker.gpu_worker:Worker.update_weights": "parallel_config.data_parallel_index",
    "distributed.weight_transfer.nccl_common:_worker_group_rank": ".data_parallel_index",
    "entrypoints.serve.engine.serving": "self.models.lora_requests[request.model]",
    "lora.worker_manager:LRUCacheWorkerLoRAManager": "self._adapter_manager = lora_manager",
    "model_executor.model_loader.reload.layerwise:finalize_layerwise_processing": (
        "_layerwise_process(layer, info)"
    ),
    "v1.engine.async_llm:AsyncLLM.generate": "self.add_request(",
    "model_executor.models.transformers.multimodal": "._get_num_multimodal_tokens(",
}
# These belong to argparse, torch and Python.
NOT_VLLMS = {"_actions", "_option_string_actions", "_inductor", "_reorder_linear_weight"}
NOT_VLLMS |= {"_linear_pointwise", "_exit", "_replace", "_asdict", "_dynamo", "_aoti", "_C"}


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_private_function_takes_what_it_is_given(path):
    assert " ".join(inspect.signature(resolve_name(f"vllm.{path}")).parameters) == SIGNATURES[path]


@pytest.mark.parametrize("path", USES)
def test_vllm_still_goes_through_a_hook(path):
    assert USES[path] in inspect.getsource(resolve_name(f"vllm.{path}"))


def test_a_processor_needs_only_the_two_methods():
    base = resolve_name("vllm.multimodal.processing:BaseMultiModalProcessor")
    assert base.__abstractmethods__ == {*filter(is_private, vars(private.WithoutFieldsOrUpdates))}


def test_vllm_still_asks_for_each_kernel():
    files = [*Path(vllm.__file__).parent.glob("v1/worker/cpu*/**/*.py")]
    files += [
        Path(vllm.__file__).parent / name
        for name in (
            "_custom_ops.py",
            "_cpu_ops.py",
            "v1/worker/cpu_worker.py",
            "model_executor/layers/activation.py",
        )
    ]
    source = "".join(file.read_text() for file in files)
    assert [kernel.__name__ for kernel in KERNELS if kernel.__name__ not in source] == []


@pytest.mark.parametrize(
    "path",
    [
        "renderer:PoolRenderer",
        "tokens:PoolTokens",
        "tokens:PoolRender",
        "handlers:PoolResponses",
        "handlers:PoolModels",
        "pooling.inputs:PoolInputs",
    ],
)
def test_each_public_method_of_an_extension_overrides_one_of_vllms(path):
    ours = resolve_name(f"raypool.frontend.vllm.{path}")
    theirs, *mixins = ours.__bases__
    methods = {name for name in vars(ours) if name[0] != "_"} - {"install", "lora_requests"}
    assert methods and methods <= {*dir(theirs)}
    # And none of its own helpers replaces one of vLLM's by chance.
    names = [name for each in (ours, *mixins) for name in (*vars(each), *each.__annotations__)]
    own = {*filter(is_private, names)} - {"_abc_impl"}
    assert [name for name in own if f"self.{name}" in inspect.getsource(theirs)] == []


def test_no_other_module_uses_one():
    assert private_imports("vllm") == {PRIVATE}
    elsewhere = {
        path: names - NOT_VLLMS
        for path, names in foreign_attributes().items()
        if not path.endswith("/private.py") and names - NOT_VLLMS
    }
    assert elsewhere == {}


def test_no_other_module_overrides_one():
    hooks = {"_run_budget_graph", *filter(is_private, vars(private.WithoutFieldsOrUpdates))}
    for path, tree in MODULES.items():
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        assert path.name == "private.py" or not defined & hooks, path
