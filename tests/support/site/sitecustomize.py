"""On the path of every process that the tests start. It takes a third off each import of vLLM."""

import gc

gc.set_threshold(50_000)
