"""Measures how the time and memory of `raypool batch` grow when its input is ten times as large."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from raypool.bench.cheap import cheap_config
from raypool.bench.pictures import marked_jpeg, scene
from raypool.bench.qwen import hollow_config
from raypool.bench.report import Figures
from raypool.bench.servers import command_for
from raypool.config import Config
from raypool.errors import RaypoolError

IMAGE_BYTES = 50_000
_SMALL_CACHE = {"max_size": "4MiB", "max_pixels_size": "1MiB"}


def measure_batch_scaling(scratch: Path, logs: Path, quick: bool) -> Figures:
    config = cheap_config(scratch, {}, cache=_SMALL_CACHE)
    rows, write = 200 if quick else 2000, partial(_table, partial(os.urandom, IMAGE_BYTES))
    return [_measure(config, scratch, logs, n, write) for n in (rows, 10 * rows)]


def measure_hollow_batch_scaling(scratch: Path, logs: Path, quick: bool) -> Figures:
    config = hollow_config(scratch / "model", cache={"max_size": "1GiB"})
    rows, write = 10 if quick else 40, partial(_table, lambda: marked_jpeg(os.urandom(16)))
    return [_measure(config, scratch, logs, n, write) for n in (rows, 10 * rows)]


def measure_pages_scaling(scratch: Path, logs: Path, quick: bool) -> Figures:
    config, rows = cheap_config(scratch, {}, cache=_SMALL_CACHE), 10 if quick else 300
    return [_measure(config, scratch, logs, n, _book) for n in (rows, 10 * rows)]


def _table(new_file: Callable[[], bytes], folder: Path, rows: int) -> Path:
    images = pa.array((new_file() for _ in range(rows)), pa.binary())
    # The file has one row group, as pandas and pyarrow write by default.
    pq.write_table(pa.table({"image": images}), table := folder / "in.parquet", write_batch_size=16)
    return table


def _book(folder: Path, pages: int) -> Path:
    """Write a PDF that cycles through ten US Letter scans at 144 dpi, stored anew on each page."""
    first, *rest = islice(cycle(scene(f"page {n}", (1224, 1584)) for n in range(10)), pages)
    first.save(book := folder / "in.pdf", save_all=True, append_images=rest, resolution=144)
    return book


def _measure(
    config: Config, folder: Path, logs: Path, rows: int, write: Callable[[Path, int], Path]
) -> dict[str, float]:
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / f"{rows}.log"
    command = [*command_for("batch", config, folder), "--prompt=Hi", "--max-tokens=1"]
    command += ["--input", str(write(folder, rows)), "--output", str(folder / str(rows))]
    began, peak, job_peak = time.monotonic(), 0, 0
    with log.open("w") as file:
        job = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    while job.poll() is None:
        used = {process: _memory_bytes(process) for process in (job, *job.children(recursive=True))}
        peak, job_peak = max(peak, sum(used.values())), max(job_peak, used[job])
        time.sleep(2)
    whole_s = time.monotonic() - began
    if not re.search(rf"{rows:,} of {rows:,} rows .*, 0 with errors", log.read_text()):
        raise RaypoolError(f"the job failed; see {log}")
    written = [file.stat().st_mtime for file in folder.glob(f"{rows}/*.parquet")]
    return {
        "rows": rows,
        "whole_command_s": whole_s,
        "first_file_to_last_s": max(written) - min(written),
        "peak_mb_of_all_processes": peak / 1e6,
        "peak_mb_of_the_driver": job_peak / 1e6,
    }


def _memory_bytes(process: psutil.Process) -> int:
    """The process's proportional set size (PSS), so that a sum counts shared memory once."""
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0
