"""A program written against the release keeps working. Its routes are tested on a real pool."""

import subprocess
import sys
from itertools import takewhile
from pkgutil import resolve_name

import pytest

from raypool import Config
from raypool.vllm_compat.args import serve_args
from tests.released import surface
from tests.support.servers import ROOT

RELEASED = surface.released()


def takes_the_same_calls(old, new):
    """Parameters may be added, if they have defaults and move no positional one."""
    before, now = ([*takewhile(lambda word: word[0] != "*", each)] for each in (old, new))
    added = [word for word in new if word not in old and word[0] != "*"]
    return now[: len(before)] == before and {*old} <= {*new} and all("=" in w for w in added)


@pytest.mark.parametrize(
    ("new", "fits"),
    [("a b=1 c=2", True), ("a c=2 b=1", False), ("a b=2", False), ("a b=1 * c", False)],
)
def test_the_comparison_of_signatures(new, fits):
    assert takes_the_same_calls(["a", "b=1"], new.split()) == fits


@pytest.mark.parametrize("path", RELEASED["python"])
def test_names_and_signatures(path):
    old, new = dict(RELEASED["python"][path]), surface.members(resolve_name(path))
    assert {*old.pop("bases", ())} <= {*new.get("bases", ())}
    assert {*old.pop("must be defined", ())} >= {*new.get("must be defined", ())}
    for name, parameters in old.items():
        assert takes_the_same_calls(parameters, new[name]), name


def test_config_keys_and_their_defaults():
    now = surface.config_keys()
    # These take the values that they took, but by default follow the size of the object store.
    sized = ("cache.max_size", "cache.max_pixels_size", "cache.max_files_size")
    expected = RELEASED["config keys"] | dict.fromkeys((*sized, "router.max_queued_size"))
    expected["server.replicas"] = None  # and this one the cores and the engines
    assert {key: now[key] for key in expected} == expected


def test_flags_and_their_defaults():
    now = surface.flags()
    assert {flag: now[flag] for flag in RELEASED["flags"]} == RELEASED["flags"]


def test_the_flags_of_vllm_that_were_accepted_still_are():
    switches = ("disable_fastapi", "disable_uvicorn", "enable_", "skip_")
    names = RELEASED["vllm flags without effect"]
    args = {name: name.startswith(switches) or "1" for name in names}
    args["uvicorn_log_level"] = "warning"
    assert serve_args(Config(model="m", engine={"args": args})).model == "m"


def test_the_command_that_measures_a_tower():
    command = [sys.executable, "-m", "raypool.encoders.measure", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert "--dtype" in shown and "--tiles" in shown
