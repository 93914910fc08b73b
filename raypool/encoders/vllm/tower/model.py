"""Loads and runs a model's towers through vLLM, without the language model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import chain

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.direct import loadable_tensors
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.model_executor.utils import weights_already_processed
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_file_store_init_method
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from raypool.config import Config
from raypool.device.download import reserve_pinned_memory
from raypool.encoders.vllm.processor.frames import splits_video
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.samples import image_of_cost
from raypool.encoders.vllm.processor.tensors import restore, shrink
from raypool.encoders.vllm.tower import eager
from raypool.encoders.vllm.tower.eager import Inputs, Item
from raypool.vllm_compat import private
from raypool.vllm_compat.architectures import UNMARKED
from raypool.vllm_compat.args import tower_config
from raypool.vllm_compat.modules import unload
from raypool.vllm_compat.support import refusal

_COST_STEP = 256
_ACTIVATIONS_SHARE, _MOST_ACTIVATIONS_BYTES = 1 / 160, 500 << 20
"""What one item's activations may take of a shared GPU. More is better spent on KV cache.

The encoder reserves over three times as much, for its graphs and for the batches around it.
"""


class Tower:
    """A model's towers, as vLLM loads them, on one device. This class runs them eagerly."""

    def __init__(
        self, config: Config, max_item_cost: int | None = None, may_raise: bool = False
    ) -> None:
        """With `may_raise`, `max_item_cost` rises to the largest item that the GPU affords."""
        self.vllm_config = tower_config(config)
        self.dtype: torch.dtype = self.vllm_config.model_config.dtype
        self.on_cpu: bool = current_platform.is_cpu()
        self.device = torch.device("cpu" if self.on_cpu else f"{current_platform.device_type}:0")
        if not self.on_cpu:
            torch.accelerator.set_device_index(self.device)
        self._copies = None if self.on_cpu else current_platform.Stream()
        self.vllm_config.kernel_config.ir_op_priority.set_default()  # as vLLM's workers do
        with set_current_vllm_config(self.vllm_config):
            if not torch.distributed.is_initialized():
                self._join_a_group_of_one()
            with private.without_pooling_heads():
                self.model = get_model(vllm_config=self.vllm_config)
        left_out = (each for each in self.model.modules() if isinstance(each, StageMissingLayer))
        if not any(each.stage_name == "language_model" for each in left_out):  # as from a plugin
            raise refusal(self.vllm_config.model_config, UNMARKED)
        # Some models keep their head outside of what they mark as the language model.
        modules = self.model.named_modules()
        heads = [name for name, module in modules if isinstance(module, ParallelLMHead)]
        unload(self.model, heads)
        self._drop_step_buffers()
        self.budget = MultiModalBudget(self.vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
        if max_item_cost and may_raise:
            max_item_cost = self._affordable_cost(max_item_cost)
        self.max_item_cost = max_item_cost
        compilation = self.vllm_config.compilation_config
        if self.max_item_cost:
            given = compilation.encoder_cudagraph_max_token_budget or self.max_item_cost
            compilation.encoder_cudagraph_max_token_budget = min(given, self.max_item_cost)

    @property
    def max_batch_cost(self) -> int:
        """vLLM's encoder budget, without the extra room for a long clip. Such a clip runs alone."""
        image = self.budget.mm_max_toks_per_item.get("image", 0)
        in_a_step = self.vllm_config.scheduler_config.max_num_batched_tokens
        most = min(self.budget.get_encoder_budget(), max(image, in_a_step))
        return min(most, self.max_item_cost or most)

    @cached_property
    def _processor(self) -> MediaProcessor:
        return MediaProcessor(self.vllm_config.model_config)

    def _affordable_cost(self, least: int) -> int | None:
        """The largest item that fits the tower's share of its GPU, or `None` if any image does."""
        if (largest := self.budget.mm_max_toks_per_item.get("image", 0)) <= least:
            return None
        probe = image_of_cost(self._processor, least)
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        (cost,) = map(len, self.encode([probe]))
        token_bytes = (torch.accelerator.max_memory_allocated() - before) / cost
        torch.accelerator.empty_cache()
        share_bytes = _ACTIVATIONS_SHARE * current_platform.get_device_total_memory()
        fitting = int(min(share_bytes, _MOST_ACTIVATIONS_BYTES) / token_bytes)
        most = max(least, fitting - fitting % _COST_STEP)
        return most if most < largest else None

    def _drop_step_buffers(self) -> None:
        """Free the buffers in which a model passes a step's tokens to its language model.

        Qwen3-VL has them for deepstack, and Gemma 4 for its per-layer embeddings. They are plain
        attributes with a row for each token of a step, so vLLM makes them even for a tower alone.
        """
        tokens = self.vllm_config.scheduler_config.max_num_batched_tokens

        def dropped(value: object) -> object:
            is_buffer = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == tokens
            return torch.empty_like(value, device="meta") if is_buffer else value

        attributes = vars(self.model)
        for name, value in attributes.items():
            if isinstance(value, list):
                value[:] = map(dropped, value)
            else:
                attributes[name] = dropped(value)

    def _join_a_group_of_one(self) -> None:
        """vLLM's layers need process groups, though nothing is ever sent in them."""
        # On CPU, each of a dozen groups would have a thread that wakes every 10 ms.
        with private.one_process_group() if self.on_cpu else nullcontext():
            init_worker_distributed_environment(
                self.vllm_config,
                rank=0,
                distributed_init_method=get_file_store_init_method(),  # no port to clash on
                local_rank=0,
                backend=current_platform.dist_backend,
            )

    def to_device(self, items: Sequence[Item]) -> list[Item]:
        """Bring shrunk items to the device. Another thread may call this during a forward pass.

        The caller must hold the result until its embeddings are on the host, so that its memory is
        not freed while a stream still uses it.
        """
        if self._copies is None:
            return [*map(restore, items)]
        try:
            with current_platform.stream(self._copies):
                return [restore(item, self.device) for item in items]
        # The items then move to the device with their batch, which can be split.
        except torch.OutOfMemoryError:
            return [*map(restore, items)]
        finally:
            self._copies.synchronize()

    def batches(self, items: Iterable[Item]) -> Iterator[Inputs]:
        return eager.batches(items, self.vllm_config.model_config, self.device)

    def forward(self, inputs: Inputs) -> list[torch.Tensor]:
        return eager.forward(self.model, inputs, self.vllm_config.model_config)

    def encode(self, items: Iterable[Item]) -> list[torch.Tensor]:
        return [rows for inputs in self.batches(items) for rows in self.forward(inputs)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return all tensors loaded from the checkpoint, even any not marked as part of a tower."""
        return {name: tensor for name, tensor in loadable_tensors(self.model) if not tensor.is_meta}

    def renew_derived_tensors(self) -> None:
        """Recompute tensors derived from the weights, as vLLM does after a kernel-format reload."""
        with set_current_vllm_config(self.vllm_config), weights_already_processed():
            finalize_model_weights(self.model)

    def move_to(self, device: torch.device | str) -> None:
        for tensor in self.tensors().values():
            tensor.data = tensor.data.to(device)

    def reserve_memory(self, buckets: Sequence[int], small: Item) -> None:
        """Run vLLM's worst-case batches, to claim their memory before an engine takes the rest.

        A small item runs too, as torch has a separate memory pool for small tensors.
        """
        batch_cost = min(self.max_batch_cost, max(buckets, default=self.max_batch_cost))
        most_bytes = 0
        for batch in chain([[small]], self._worst_batches(batch_cost)):
            # torch keeps memory per stream, and one batch is copied while another runs.
            shrunk = [*map(shrink, batch)]
            running, _waiting = self.to_device(shrunk), self.to_device(shrunk)
            # `Download` copies a batch's embeddings, and the previous batch's copy may still exist.
            if rows := self.encode(running):
                _leaving = [torch.cat(rows) for _ in range(2)]
                most_bytes = max(most_bytes, _leaving[0].nbytes)
            if self._copies is not None:  # the copy stream is about to reuse `running`'s memory
                torch.accelerator.synchronize()
        reserve_pinned_memory(most_bytes)

    def _worst_batches(self, batch_cost: int) -> Iterator[list[Item]]:
        modalities = [*self.budget.mm_max_toks_per_item]
        if {"image", "video"} <= {*modalities} and splits_video(self.vllm_config.model_config):
            # A split video's frames come in batches no larger than those of images.
            modalities.remove("video")
        if self.max_item_cost:  # a video that is no larger takes no more than this image
            yield [image_of_cost(self._processor, self.max_item_cost)]
            modalities = [each for each in modalities if each == "audio"]
        for modality in modalities:
            fitting = max(1, batch_cost // self.budget.mm_max_toks_per_item[modality])
            many = self.budget.get_dummy_encoder_profile_inputs(modality)[:fitting]
            for batch in (self.budget.get_dummy_encoder_profile_single_input(many) or [], many):
                yield [item for _, item in batch]
