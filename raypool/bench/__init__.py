"""`raypool bench`: stock `vllm serve` and raypool, taking turns at the same seeded requests."""
