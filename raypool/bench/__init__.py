"""`raypool bench`: measures stock `vllm serve` and raypool in turn, on the same seeded requests."""
