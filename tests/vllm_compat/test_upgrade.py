"""On an upgrade of vLLM, these fail for each thing that raypool has not yet decided on.

Once each difference is dealt with, renew surface.json with `python -m tests.support.vllm_surface`.
A new override of one of vLLM's methods needs that too.
"""

import json
import subprocess
import sys

import pytest

from tests.support import vllm_surface
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow

WHAT_TO_DO = {
    "routes": "List it in vllm_compat/routes.py. To serve it, see frontend/vllm/routers.py.",
    "fields": "Test that it works as in stock, or refuse it in OpenAILayer.screen.",
    "content parts": "Take it or refuse it in frontend/vllm/messages.py, unless it is text.",
    "flags": "Check that it works in a pool, or list it in vllm_compat/options.py.",
    "transports": "Add it to docs/rl.md. If it cannot work, refuse it in vllm_compat/options.py.",
    "interfaces": "Check that raypool's client, connector or gate can do without the method.",
    "hooks": "Check raypool's override of it, or its kernel.",
}


@pytest.fixture(scope="module")
def surface(tmp_path_factory):
    file = tmp_path_factory.mktemp("surface") / "surface.json"
    command = [sys.executable, "-m", vllm_surface.__name__, file]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(file.read_text())


@pytest.mark.parametrize("section", WHAT_TO_DO)
def test_vllm_has_only_what_raypool_has_decided_on(surface, section):
    found, recorded = {*surface[section]}, {*json.loads(vllm_surface.RECORD.read_text())[section]}
    changes = [f"gone: {each}" for each in recorded - found]
    changes += [f"new: {each}" for each in found - recorded]
    assert found and not changes, "\n".join([*sorted(changes), WHAT_TO_DO[section], __doc__])


def test_an_override_that_lacks_one_of_vllms_parameters_is_found(monkeypatch):
    """Such a fault must not slip into a renewed record."""
    from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

    class Outdated(EncoderCacheManager):
        __module__ = "raypool.outdated"

        def can_allocate(self, request, input_id, *args):
            return True

    monkeypatch.setattr(vllm_surface, "own_classes", lambda: [(Outdated, Outdated.__mro__)])
    (misfit,) = vllm_surface.misfits()
    assert "unexpected keyword argument 'pending_evictions'" in misfit
