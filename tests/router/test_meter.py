import pytest

from raypool.protocol.encoder import FileReport
from raypool.protocol.media import Layout
from raypool.router.meter import Meter


@pytest.mark.parametrize(
    ("seconds", "files"), [([], 1), ([0.03], 1), ([1e-5] * 50, 16), ([1e-5] * 50 + [0.1], 1)]
)
def test_files_share_a_call_only_while_they_are_cheaper_than_it(seconds, files):
    meter = Meter()
    for each in seconds:
        meter.prepared(FileReport(Layout(4), (), 0, each))
    assert meter.files_per_call == files
