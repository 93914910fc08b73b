"""`raypool check`: compares a pool's answers with stock vLLM's."""
