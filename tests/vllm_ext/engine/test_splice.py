import pickle

import pytest
import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange

from raypool import RaypoolError
from raypool.media.rows import to_rows
from raypool.vllm_ext.engine.llm import splice

MASK = torch.tensor([False, True, True, False, True])


def prompt():
    items = MultiModalKwargsItems({"image": [MultiModalKwargsItem({})]})
    span = PlaceholderRange(offset=1, length=5, is_embed=MASK)
    return pickle.loads(pickle.dumps(mm_input([0] * 7, items, {"image": ["k"]}, {"image": [span]})))


def test_a_sparse_span_takes_one_row_per_true_position():
    rows = torch.randn(3, 8)
    spliced = splice(prompt(), {"k": to_rows(rows)}, 8, "float32")
    (element,) = spliced["mm_kwargs"]["image"][0].values()
    assert element.data.equal(rows)
    assert spliced["mm_placeholders"]["image"][0].is_embed.equal(MASK)


@pytest.mark.parametrize(
    "rows",
    [torch.ones(5, 8), torch.ones(3, 9), torch.ones(1, 3, 8), torch.ones(3, 8).half(), None],
    ids=["count", "width", "rank", "dtype", "absent"],
)
def test_wrong_rows_never_reach_vllm(rows):
    with pytest.raises(RaypoolError, match=r"image 1: expected rows float32\[3, 8\], got "):
        splice(prompt(), {} if rows is None else {"k": to_rows(rows)}, 8, "float32")
