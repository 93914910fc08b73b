"""What a trainer brings into vLLM's workers: an extension, and a transport that needs no GPU."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_common import _worker_group_rank
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine


class Extension:
    def where(self):
        return {"pid": os.getpid(), "index": self.parallel_config.data_parallel_index}

    def load_folder(self, folder):
        """As prime-rl's does."""
        self.get_model().load_weights(load_file(Path(folder) / "model.safetensors").items())

    def scale(self, name, factor, only=None):
        """Straight into a parameter, past every loader."""
        if only in (None, self.parallel_config.data_parallel_index):
            self.get_model().get_parameter(name).data.mul_(factor)

    def fail_to_wake_once(self):
        def wake_up(tags=None):
            del self.wake_up
            raise MemoryError("the trainer has it")

        self.wake_up = wake_up

    def become_fragile(self):
        """From now on, a request's `vllm_xargs` can end the step in which it starts."""
        execute = self.execute_model

        def execute_model(step):
            for request in step.scheduled_new_reqs:
                match request.sampling_params.extra_args.get("crash"):
                    case "raise":
                        raise RuntimeError("a request has hit a bug")
                    case "exit":
                        os._exit(1)
                    case "actor":
                        os.kill(os.getppid(), signal.SIGSEGV)
                        time.sleep(3600)
                    case "hang":
                        time.sleep(3600)
            return execute(step)

        self.execute_model = execute_model

    def load_slowly(self, folder, began, gate):
        Path(began).touch()
        while not Path(gate).exists():
            time.sleep(0.05)
        self.load_folder(folder)


@dataclass
class Group:
    """vLLM's rendezvous for NCCL, which hangs unless each rank comes once. It carries tensors."""

    group: StatelessProcessGroup

    @classmethod
    def join(cls, port, rank, world_size):
        return cls(
            StatelessProcessGroup.create("127.0.0.1", port, rank, world_size, store_timeout=90)
        )

    def send(self, tensors):
        for tensor in tensors:
            self.group.broadcast_obj(tensor, 0)


class OverTcp(NCCLWeightTransferEngine):
    """vLLM's NCCL transport, with its fields, ranks and reload, but for NCCL itself."""

    def init_transfer_engine(self, init_info):
        rank = _worker_group_rank(init_info.rank_offset, self.parallel_config)
        self._group = Group.join(init_info.master_port, rank, init_info.world_size).group

    def receive_weights(self, update_info):
        received = [(name, self._group.broadcast_obj(None, 0)) for name in update_info.names]
        for pair in received:
            self.model.load_weights([pair])


WeightTransferEngineFactory.register_engine("tcp", OverTcp)
