"""Hashes the files of a local model and of a projector, which can change, unlike a hub revision."""

import re
from pathlib import Path

from raypool.config import Config
from raypool.errors import ConfigError
from raypool.protocol.keys import digest
from raypool.protocol.pool import ResolvedModel
from raypool.storage.cache import file_digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_OTHER_FILES = re.compile(r"config|token|vocab|merges|template|\.index\.json|params\.json|\.py$")
_TRAINERS_FILES = (".", "optimizer", "scheduler", "scaler", "rng_state", "trainer_", "training_")


def projector_digest(config: Config) -> dict[str, str]:
    """Hash the projector's file, if any. Its path will not do, as retraining keeps the path."""
    path = Path(str(config.encoder.options.get("projector")))
    return {"projector": digest(path.read_bytes())} if path.is_file() else {}


def local_or_hub(name: str) -> str:
    """Make a local path absolute, as actors may have another working folder. Keep a hub's name."""
    return str(path.absolute()) if name and (path := Path(name).expanduser()).exists() else name


def check_files(resolved: ResolvedModel, with_weights: bool = True) -> None:
    """Raise unless this node has the model files that the pool started with, and no new weights."""
    then, now = resolved.files, local_files(resolved.config)
    for name in then.keys() | {name for name in now if name.endswith(_WEIGHTS)}:
        if then.get(name) != now.get(name) and (with_weights or not name.endswith(_WEIGHTS)):
            raise ConfigError(
                f"on this node, {name} is not as it was when the pool started. "
                "Put it back as it was, or restart the pool"
            )


def local_files(config: Config) -> dict[str, str]:
    files = {f"{config.model}/{name}": each for name, each in folder_digests(config.model).items()}
    return files | {
        str(config.encoder.options[k]): each for k, each in projector_digest(config).items()
    }


def folder_digests(model: str) -> dict[str, str]:
    """Hash each file that defines a local model. The digests take the place of a revision."""
    files = filter(Path.is_file, Path(model).iterdir()) if Path(model).is_dir() else ()
    read = (f for f in files if f.suffix in _WEIGHTS or _OTHER_FILES.search(f.name))
    return {f.name: file_digest(f) for f in read if not f.name.startswith(_TRAINERS_FILES)}


def sizes_and_times(model: str) -> list[tuple[str, int, int]]:
    """List each file's name, size and time, by which format 1 identified a model's folder."""
    files = sorted(filter(Path.is_file, Path(model).iterdir())) if Path(model).is_dir() else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
