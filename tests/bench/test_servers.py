import subprocess
import sys

import psutil
import pytest

from raypool.bench.servers import Server, suspended
from tests.support.servers import wait_until

WITH_A_CHILD = "import os; os.fork() and print(flush=True); os.read(0, 1)"


def test_a_suspended_server_and_its_children_run_again_though_the_run_failed():
    command, pipe = [sys.executable, "-c", WITH_A_CHILD], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        server = Server([], [psutil.Process(process.pid)])

        def stopped():
            return [each.status() == psutil.STATUS_STOPPED for each in server.family()]

        with pytest.raises(KeyboardInterrupt), suspended([server]):
            wait_until(lambda: stopped() == [True, True])
            raise KeyboardInterrupt
        wait_until(lambda: stopped() == [False, False])
