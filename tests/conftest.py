import os

# Before Ray or vLLM is imported: no usage reports, and every server on loopback.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_WAIT_POLICY="passive",
    GOMP_SPINCOUNT="1000",
    RAY_LOG_MONITOR_MANY_FILES_THRESHOLD="0",  # or an idle Ray looks for logs ten times a second
)
os.environ.pop("RAY_ADDRESS", None)

import ctypes
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from tests.simulated_gpu.machine import FOLDER_VARIABLE, Machine
from tests.support.servers import ROOT, SITE, SMOLVLM, SMOLVLM_REVISION, stock_vllm, wait_until

# Actors import the backends in tests/support.
os.environ["PYTHONPATH"] = f"{ROOT}:{SITE}"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

OWN_MACHINE = [Machine(Path(os.environ[FOLDER_VARIABLE]))] if FOLDER_VARIABLE in os.environ else []

# By the start of their paths. The tests of a group share servers. Qwen's and SmolVLM's do not fit
# in memory together, so one group has both, one after the other. The other group has the rest of
# what is large, so that no two of those run at once.
GROUPS = {
    "models": (
        *("tests/end_to_end/qwen/", "tests/end_to_end/smolvlm/"),
        *("tests/end_to_end/test_demo", "tests/vllm_compat/cpu/"),
    ),
    "others": ("tests/end_to_end/faults/", "tests/end_to_end/test_cluster", "tests/gpu/test_serve"),
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The two groups' servers take up to 21 GB together."""
    import psutil

    return 2 if psutil.virtual_memory().total > 22 * 2**30 else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """pytest-xdist runs each group in one process. Any other file is a group of its own."""
    if not hasattr(config, "workerinput"):
        return

    def group(item):
        shared = (name for name, paths in GROUPS.items() if item.nodeid.startswith(paths))
        return next(shared, str(item.location[0]))

    items.sort(key=lambda item: group(item) not in GROUPS)  # the longest start first
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU; tests/gpu/test_device.py runs it on a simulated one")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test fails on any finding of a simulated machine that it uses, or that pytest runs on."""
    machines = [value for value in item.funcargs.values() if isinstance(value, Machine)]
    with ExitStack() as checks:
        for machine in (*machines, *OWN_MACHINE):
            checks.enter_context(machine.checked())
        return (yield)


def pytest_runtest_teardown(item):
    """Stock's SmolVLM takes over 3 GB, so it ends with the last test that needs it."""
    if server := (item.funcargs or {}).get("stock_smolvlm"):
        users = [each for each in item.session.items if "stock_smolvlm" in each.fixturenames]
        if item is users[-1]:
            server.close()


@pytest.fixture(scope="module", autouse=True)
def freed_memory():
    """glibc would keep what a module's large files took, which the servers need."""
    yield
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Each run compiles its towers afresh, once, and leaves the user's cache alone."""
    folder = tmp_path_factory.mktemp("compiled")
    os.environ["RAYPOOL_CACHE_DIR"] = str(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    from tests.support.checkpoints import build

    return build("qwen3_vl", tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def stock_smolvlm(tmp_path_factory):
    flags = [f"--revision={SMOLVLM_REVISION}"]
    with stock_vllm(SMOLVLM, tmp_path_factory.mktemp("stock"), flags=flags) as server:
        yield server


@pytest.fixture(scope="session")
def graphs_if_needed(request):
    """For a shared server's `encoder.graphs`. Compiling takes minutes."""
    return "auto" if any("compiled" in t.fixturenames for t in request.session.items) else "off"


@pytest.fixture
def compiled(server):
    """Until then the eager tower serves, so tests that do not care run meanwhile."""
    wait_until(lambda: all(e["graphs"] != "compiling" for e in server.stats()["encoders"]))


@pytest.fixture(scope="module")
def local_ray():
    import ray

    from raypool.runtime.private import start_embedded

    start_embedded(include_dashboard=False)
    yield
    ray.shutdown()
