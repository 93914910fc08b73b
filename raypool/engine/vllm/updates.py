"""What a worker does around a trainer's calls, and how it tells what they have changed."""

import copy
import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, weight_update_active
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from raypool.device.weights import checksum, write_tensors
from raypool.engine.vllm.partial_updates import PartialUpdates
from raypool.errors import describe
from raypool.vllm_compat import private
from raypool.vllm_compat.modules import tower_modules
from raypool.vllm_compat.names import Method

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker
else:
    Worker = object
logger = logging.getLogger(__name__)


class TakesUpdates(Worker):
    """A mixin for vLLM's worker that runs a trainer's calls, and checksums the weights."""

    def raypool_answer(self, method: str, *args: Any) -> list[Any]:
        """Call a method, and return its name, its result and its error, without raising.

        If a rank raised, vLLM would stop reading the other ranks' answers, and would mistake them
        for the answers to its next call.
        """
        try:
            return [method, getattr(self, method)(*args), None]
        except Exception as error:
            logger.exception("A worker's call failed")
            return [method, None, describe(error)]

    def raypool_refusal(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> str | None:
        """Return why a call is bound to fail, if that is known before vLLM begins to reload."""
        if not callable(getattr(self, method, None)):
            return f"the workers have no method {method!r}; see --worker-extension-cls"
        if method == Method.RELOAD and (path := kwargs.get("weights_path", [*args, None, None][1])):
            model = copy.copy(self.model_config)
            model.model, model.model_weights, model.revision = path, "", None
            try:
                get_model_loader(self.load_config).download_model(model)
            except Exception as error:
                return f"there are no weights at {path!r}: {describe(error)}"
        return None

    def raypool_call(
        self, place: int, needs_all: bool, method: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call a method as vLLM's data-parallel engine with the index `place` would.

        Each transport ranks a worker by that index, and `update_weights` picks from a list by it.
        `needs_all` means that the previous weights are lost, so an update must not leave any out.
        """
        parallel, partial = self.parallel_config, self._raypool_partial_updates
        own, parallel.data_parallel_index = parallel.data_parallel_index, place
        try:
            with private.before_layers_are_rebuilt(partial.may_rebuild):
                result = self._call_or_abandon(method, args, kwargs)
        finally:
            parallel.data_parallel_index = own
        partial.check_kept(self.get_model())
        if needs_all and method in (Method.FINISH, Method.RELOAD):
            partial.check_whole(self.get_model(), self.model_config.sleep_preserve_parameter_names)
        return result

    @cached_property
    def _raypool_partial_updates(self) -> PartialUpdates:
        return PartialUpdates()

    def _call_or_abandon(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if method in (Method.START, Method.START_DRAFT, Method.RELOAD):
                self._abandon_update()
            return getattr(self, method)(*args, **kwargs)
        except Exception:
            if method in (Method.UPDATE, Method.FINISH, Method.RELOAD):
                self._abandon_update()
            raise

    def _abandon_update(self) -> None:
        """End any unfinished update, so that it can be sent again.

        Otherwise a layerwise reload would count a tensor twice.
        """
        private.end_weight_update(self)
        if weight_update_active() and not reloads_directly(model := self.get_model()):
            with set_current_vllm_config(self.vllm_config):
                finish_reload(model, self.model_config, self.device)
        self._raypool_partial_updates.begin()

    def raypool_checksums(self, tower_names: Sequence[str] | None) -> list[str] | None:
        """Return the checksums of the other weights and of the tower, or `None` during a reload."""
        weights = dict(self.get_model().named_parameters())
        if weight_update_active() or any(weight.is_meta for weight in weights.values()):
            return None
        for name, weight in weights.items():
            if weight.is_cpu and name.endswith(".weight") and not weight.numel():
                raise RuntimeError(f"this build of vLLM keeps {name} inside its kernels")
        if not get_pp_group().is_first_rank:
            return [checksum(weights), ""]
        tower = self._tower_tensors(tower_names)
        counted = {*map(id, tower.values())}
        rest = {name: weight for name, weight in weights.items() if id(weight) not in counted}
        return [checksum(rest), checksum(tower)]

    def raypool_write_tower(self, tower_names: Sequence[str], path: str) -> None:
        if self.rank == 0:
            with Path(path).open("wb") as file:
                write_tensors(self._tower_tensors(tower_names), file)

    def _tower_tensors(self, names: Sequence[str] | None) -> dict[str, torch.Tensor]:
        """Return the tensors that the encoders name, or by default the towers' parameters."""
        model, every = self.get_model(), {"remove_duplicate": False}
        if names is None:
            prefixes = tuple(f"{name}." for name in tower_modules(model))
            return {name: t for name, t in model.named_parameters() if name.startswith(prefixes)}
        found = chain(model.named_parameters(**every), model.named_buffers(**every))
        # LoRA moves each layer that it wraps to `base_layer`.
        tensors = {name.replace(".base_layer.", "."): tensor for name, tensor in found}
        return {name: tensors[name] for name in names if name in tensors}
