"""Runs a command on simulated GPUs. It fails if the command does, or if there is a finding."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.simulated_gpu.machine import Machine

parser = argparse.ArgumentParser("python -m tests.simulated_gpu", description=__doc__)
parser.add_argument("--gpus", type=int, default=Machine.gpus)
parser.add_argument("--memory-mib", type=int, default=Machine.memory_mib, help="of each GPU")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
if not args.command:
    parser.error("name a command to run")

with TemporaryDirectory() as folder:
    machine = Machine(Path(folder), args.gpus, args.memory_mib)
    with subprocess.Popen(args.command, env=machine.env) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command gets Ctrl-C too, and ends itself
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    sys.exit("\n".join(machine.take_findings()) or process.returncode)
