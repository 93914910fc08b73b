"""The trainer's side of vLLM's `sparse_disk` transport, as far as the benchmark needs it."""

from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches


def publish_empty_patch(folder: str, version: int) -> None:
    save_sparse_patches([], folder, version)
