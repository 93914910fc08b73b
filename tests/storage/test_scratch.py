"""A scratch folder ends with its process, however that ends."""

import subprocess
import sys
import tempfile
from pathlib import Path

from raypool.storage.scratch import ScratchFolder

HOLD = "from raypool.storage.scratch import *; print(ScratchFolder().path, flush=True); input()"


def test_a_new_folder_deletes_those_of_killed_processes_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    first, second = ScratchFolder(), ScratchFolder()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as other:
        theirs = Path(other.stdout.readline().strip())
        (theirs / "file").touch()
        assert {first.path, theirs} == {*tmp_path.iterdir()}
        other.kill()

    assert {first.path, second.path} == {*tmp_path.iterdir()}
    first.close()
    second.close()
    assert not [*tmp_path.iterdir()]
