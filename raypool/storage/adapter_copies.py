"""Private copies of LoRA adapters, so that a loaded adapter does not depend on its folder."""

import shutil
from pathlib import Path
from typing import TypeAlias

from raypool.storage.scratch import ScratchFolder

AdapterFiles: TypeAlias = dict[str, bytes]
"""The contents of an adapter's files, by name."""
_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
"""vLLM reads the first of these that exists."""


def read_adapter_files(folder: Path) -> AdapterFiles:
    """Read the files that vLLM would load. A folder without a config raises `FileNotFoundError`."""
    weights = [name for name in _WEIGHTS if (folder / name).is_file()]
    return {name: (folder / name).read_bytes() for name in (_CONFIG, *weights[:1])}


class AdapterCopies:
    """One process's copies of adapters, each in a folder that is named after the adapter's id."""

    def __init__(self) -> None:
        self._scratch = ScratchFolder()

    def folder(self, adapter_id: int) -> Path:
        return self._scratch.path / str(adapter_id)

    def write(self, adapter_id: int, files: AdapterFiles) -> None:
        folder = self.folder(adapter_id)
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)

    def read(self, adapter_id: int) -> AdapterFiles:
        return read_adapter_files(self.folder(adapter_id))

    def delete(self, adapter_id: int) -> None:
        shutil.rmtree(self.folder(adapter_id), ignore_errors=True)

    def close(self) -> None:
        self._scratch.close()
