"""Does `raypool batch` take ten times as long for ten times the rows, in the same memory?

python -m raypool.bench.batch_scaling [ROWS]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from raypool.bench.cheap import cheap_config, memory_bytes

IMAGE_BYTES = 50_000


def measure(folder: Path, rows: int) -> dict[str, float]:
    images = pa.array((os.urandom(IMAGE_BYTES) for _ in range(rows)), pa.binary())
    # One row group, as pandas and pyarrow write by default.
    pq.write_table(pa.table({"image": images}), table := folder / "in.parquet", write_batch_size=16)
    command = [Path(sys.executable).with_name("raypool"), "batch", folder / "pool.yaml"]
    command += ["--input", table, "--output", folder / str(rows), "--prompt=Hi", "--max-tokens=1"]
    began, peak, job_peak = time.monotonic(), 0, 0
    with (log := folder / "log").open("w") as file:
        job = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    while job.poll() is None:
        used = {process: memory_bytes(process) for process in (job, *job.children(recursive=True))}
        peak, job_peak = max(peak, sum(used.values())), max(job_peak, used[job])
        time.sleep(2)
    whole_s = time.monotonic() - began
    assert re.search(rf"{rows:,} of {rows:,} rows .*, 0 with errors", log.read_text()), (
        log.read_text()
    )
    first, *_, last = sorted(file.stat().st_mtime for file in folder.glob(f"{rows}/*.parquet"))
    return {
        "whole command, s": whole_s,
        "first file to last, s": last - first,
        "peak memory, all processes, MB": peak / 1e6,
        "peak memory, driver, MB": job_peak / 1e6,
    }


def main(rows: int = 2000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = cheap_config(folder) | {"cache": {"max_size": "4MiB", "max_pixels_size": "1MiB"}}
        (folder / "pool.yaml").write_text(yaml.safe_dump(config))
        small, large = measure(folder, rows), measure(folder, 10 * rows)
    print(f"{'rows':32}{rows:>10,}{10 * rows:>10,}{'ratio':>8}")
    for figure, value in small.items():
        print(f"{figure:32}{value:>10,.1f}{large[figure]:>10,.1f}{large[figure] / value:>8.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
