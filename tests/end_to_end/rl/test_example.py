import re
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.mark.parametrize("flags", [[], ["--train-tower"]], ids=["frozen", "trained"])
def test_the_reward_rises_and_the_sampler_keeps_up_with_the_trainer(flags):
    command = [sys.executable, ROOT / "examples" / "train_with_rl.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr[-4000:]
    steps = re.findall(r"reward (\S+), gap (\S+), encoded (\d+)", done.stdout)
    rewards, gaps, encoded = ([*map(float, column)] for column in zip(*steps, strict=True))
    assert len(steps) == 60 and rewards[0] < 0.25 and rewards[-1] > 0.7
    assert max(gaps) < 1e-3
    assert encoded == [16 * (step + 1 if flags else 1) for step in range(60)]
