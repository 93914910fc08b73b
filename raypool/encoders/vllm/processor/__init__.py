"""vLLM's media processor, and the layouts that are read from it."""
