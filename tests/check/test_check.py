"""That `raypool check` can fail. tests/end_to_end/test_commands.py runs it whole."""

import numpy as np
import pytest
import torch

from raypool.check.run import Report, show
from raypool.check.stock import Comparison, compare, compare_pooled
from raypool.encoders.audit import audit
from raypool.protocol.encoder import Audit, BatchLimits
from raypool.results import Pooled, Trace
from tests.support.backends import Configurable


def answer(*steps, prompt=(1, 2)):
    """Each step is the chosen token and its log-probability, then the runner-up and its own."""
    content = [
        {"token": str(a), "logprob": p, "top_logprobs": [{"token": str(b), "logprob": q}]}
        for a, p, b, q in steps
    ]
    choice = {"token_ids": [step[0] for step in steps], "logprobs": {"content": content}}
    return {"prompt_token_ids": [*prompt], "choices": [choice]}


STOCK = answer((5, -0.5, 6, -2.0), (7, -1.0, 8, -1.0001))


@pytest.mark.parametrize(
    ("ours", "agrees", "words"),
    [
        (STOCK, True, "equal"),
        (answer((5, -0.51, 6, -2), (7, -1, 8, -1)), False, "equal"),
        (answer((6, -0.5, 5, -2), (7, -1, 8, -1)), False, "differ at 1"),
        (answer((5, -0.5, 6, -2), (8, -1, 7, -1)), True, "equal until a tie at 2"),
        (answer((5, -0.5, 6, -2), (7, -1, 8, -1), prompt=[1]), False, "the prompts differ"),
    ],
)
def test_agreement(ours, agrees, words):
    result = compare(ours, STOCK, 1e-3)
    assert (result.agrees, result.tokens) == (agrees, words)


@pytest.mark.parametrize(
    ("vector", "tokens", "agrees"),
    [
        ([0.6, 0.8], 5, True),
        ([0.61, 0.8], 5, False),
        ([0.6, 0.8], 6, False),
        ([np.nan, 1], 5, False),
    ],
)
def test_agreement_of_vectors(vector, tokens, agrees):
    stock = {"data": [{"data": [0.6, 0.8]}], "usage": {"prompt_tokens": 5}}
    assert compare_pooled(Pooled(np.array(vector), tokens, Trace()), stock, 1e-3).agrees == agrees


@pytest.mark.parametrize(("factor", "mismatch"), [(1, False), (1.01, True)])
def test_an_audit_compares_the_graph_with_eager(factor, mismatch):
    backend = Configurable("none")
    backend.forward_batch = lambda _, bucket: [torch.ones(4, 8) * (factor if bucket else 1)]
    result = audit(backend, BatchLimits((8,), 8), b"")
    assert (result.cost, bool(result.mismatch)) == (4, mismatch)
    assert result.graphed_s is not None
    assert audit(backend, BatchLimits((), 8), b"").graphed_s is None


@pytest.mark.parametrize(
    "report",
    [
        Report({"a": Comparison(False, "differ at 1")}, {}, None, False, 1e-3),
        Report({"a": None}, {"a": Audit(4, 0, 0, 0, mismatch="differs")}, None, False, 1e-3),
        Report({"a": None}, {"a": Audit(4, 0, 0)}, "the capture failed", True, 1e-3),
    ],
    ids=["answer", "graph", "capture"],
)
def test_any_one_failure_fails_the_check(report, capsys):
    show(report)
    assert not report.passed
    assert "The check FAILED." in capsys.readouterr().out
