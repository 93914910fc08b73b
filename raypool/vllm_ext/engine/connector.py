"""The splice: rows arrive inside a request and leave through vLLM's encoder cache.

Every request brings its own rows, so the connector mirrors no cache. It holds them until the
request ends, since a preempted request asks for them again.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import ECTransferConfig, VllmConfig
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
)
from vllm.multimodal.inputs import (
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalSharedField,
)
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from raypool.vllm_ext import private
from raypool.vllm_ext.orphans import die_with_parent

_FIELD = "raypool_rows"


def transfer_config() -> ECTransferConfig:
    return ECTransferConfig(
        ec_connector=RowsConnector.__name__,
        ec_connector_module_path=__name__,
        ec_role="ec_consumer",
    )


def with_rows(metadata: MultiModalKwargsItem, rows: torch.Tensor) -> MultiModalKwargsItem:
    element = MultiModalFieldElem(rows, MultiModalSharedField(batch_size=1))
    return MultiModalKwargsItem({**metadata, _FIELD: element})


@dataclass
class RowsToLoad(ECConnectorMetadata):
    rows: dict[str, torch.Tensor] = field(default_factory=dict)


class RowsConnector(ECConnectorBase):
    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        die_with_parent()  # this is the one piece of raypool in each of an engine's processes
        self._held: dict[str, list[torch.Tensor]] = {}
        self._step = RowsToLoad()
        self._device = vllm_config.device_config.device

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        # Left in the request, rows would travel to every worker even when those have them already.
        self._held[request.request_id] = [f.data.pop(_FIELD).data for f in request.mm_features]

    def has_cache_item(self, identifier: str) -> bool:
        return True

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        identifier = request.mm_features[index].identifier
        self._step.rows[identifier] = self._held[request.request_id][index]

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> RowsToLoad:
        step, self._step = self._step, RowsToLoad()
        return step

    def request_finished(self, request: Request) -> tuple[bool, None]:
        self._held.pop(request.request_id, None)
        return False, None

    # In each worker

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        device = self._device
        for identifier, rows in private.bound_metadata(self).rows.items():
            on_cpu = device.type == "cpu"
            encoder_cache[identifier] = rows if on_cpu else async_tensor_h2d(rows, device=device)

    def save_caches(
        self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any
    ) -> None:
        raise NotImplementedError("an engine without a tower has no rows to save")
