"""A rank's part of the connector: it copies embeddings from the region, and into the outbox."""

import atexit
import gc
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import zmq
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_world_group
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
    ECConnectorWorkerMetadata,
)

from raypool.device.region import Extent, RegionReader, RegionSaver
from raypool.encoders.vllm.tower.widths import with_audio_padding, without_audio_padding
from raypool.engine.vllm import core_messages
from raypool.protocol.media import Key
from raypool.runtime.processes import die_with_parent
from raypool.vllm_compat import private


@dataclass
class Copies(ECConnectorMetadata):
    """The scheduler's message to the ranks: which items to copy in this step."""

    loads: list[tuple[int, Key, Extent]] = field(default_factory=list)
    """Each item's ticket, key and place in the staging region."""
    saves: dict[Key, tuple[int, Extent]] = field(default_factory=dict)
    """For each item that the step encodes, its ticket and its place in the outbox."""
    audio: set[Key] = field(default_factory=set)
    """The keys of the loads that are audio, whose embeddings may have padding."""


@dataclass
class Loaded(ECConnectorWorkerMetadata):
    """The ranks' message to the scheduler: which slots they have finished copying."""

    tickets: list[int]
    """A slot's ticket appears once for each rank that has finished its copy."""

    def aggregate(self, other: "Loaded") -> "Loaded":
        return Loaded(self.tickets + other.tickets)


class Loads:
    """Copies embeddings from the staging region into one rank's encoder cache."""

    def __init__(self, reader: RegionReader) -> None:
        self._reader = reader
        self._tickets = deque[int]()

    def start(self, copies: Copies, encoder_cache: dict[Key, torch.Tensor]) -> None:
        for ticket, key, extent in copies.loads:
            encoder_cache[key] = self._reader.load(extent)
            self._tickets.append(ticket)

    def ended(self) -> Loaded | None:
        tickets = [self._tickets.popleft() for _ in self._reader.finished()]
        return Loaded(tickets) if tickets else None

    def close(self) -> None:
        self._reader.close()


class Saves:
    """Copies what the tower has made into the outbox. One rank does so, as all have the same.

    It tells the engine's actor itself. So the embeddings go on to the cache while the language
    model runs, when the host has little else to do.
    """

    def __init__(self, saver: RegionSaver, address: str) -> None:
        self._saver = saver
        self._socket = core_messages.open_socket(zmq.Context.instance())
        self._socket.connect(core_messages.rank_address(address))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saves")

    def start(self, copies: Copies, made: dict[Key, torch.Tensor]) -> None:
        for key, (ticket, extent) in copies.saves.items():
            self._thread.submit(self._report, ticket, self._saver.save(made.get(key), extent))

    def _report(self, ticket: int, wait: Callable[[], bool]) -> None:
        core_messages.send(self._socket, core_messages.Saved(ticket, wait()))

    def close(self) -> None:
        self._thread.shutdown()
        self._socket.close()
        self._saver.close()


class RankConnector(ECConnectorBase):
    """The half of the encoder-cache connector that vLLM calls in each worker."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        # This is done here, as the connector is the one part of raypool in every engine process.
        die_with_parent()
        # Garbage collection at exit would take seconds, and vLLM kills a process that exits slowly.
        atexit.register(gc.freeze)
        self._shared = vllm_config.ec_transfer_config.ec_connector_extra_config
        self._dtype, self._device = vllm_config.model_config.dtype, vllm_config.device_config.device
        self._model = vllm_config.model_config
        self._rank_loads: Loads | None = None
        self._rank_saves: Saves | None = None

    def start_worker_services(self) -> None:
        if get_pp_group().is_first_rank:
            device = self._device
            if device.type == "cuda":
                device = torch.device("cuda", torch.cuda.current_device())
            self._rank_loads = Loads(RegionReader(self._shared["region"], device))
            if (outbox := self._shared["outbox"]) and get_world_group().is_first_rank:
                self._rank_saves = Saves(RegionSaver(outbox, device), self._shared["address"])

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        self._encoder_cache = encoder_cache
        if self._rank_loads is not None:
            copies = private.bound_metadata(self)
            self._rank_loads.start(copies, encoder_cache)
            for key in copies.audio:
                encoder_cache[key] = without_audio_padding(encoder_cache[key], self._model)

    def save_caches(
        self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any
    ) -> None:
        raise NotImplementedError("vLLM calls this only in a producer")

    def build_connector_worker_meta(self) -> Loaded | None:
        """vLLM calls this in every step, between the tower and the language model."""
        if self._rank_saves is not None:
            copies = private.bound_metadata(self)
            made = {
                key: with_audio_padding(self._encoder_cache[key], self._model)
                for key in copies.saves
                if key in self._encoder_cache
            }
            self._rank_saves.start(copies, made)
        return self._rank_loads.ended() if self._rank_loads else None

    def shutdown(self) -> None:
        if self._rank_loads is not None:
            self._rank_loads.close()
        if self._rank_saves is not None:
            self._rank_saves.close()
