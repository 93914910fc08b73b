import pickle

import pytest
import torch

from raypool.media.rows import to_rows, to_tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_keep_their_values_and_hold_nothing_of_their_batch(dtype):
    batch = torch.randn(1000, 8).to(dtype)
    expected = batch[2:5].clone()
    rows = to_rows(batch[2:5])
    batch.zero_()  # as a graph's next replay does

    assert rows.data.base.untyped_storage().nbytes() == expected.nbytes
    restored = to_tensor(pickle.loads(pickle.dumps(rows)))
    assert restored.dtype == dtype and restored.equal(expected)
