"""`raypool check`: the pool's answers beside stock vLLM's."""
