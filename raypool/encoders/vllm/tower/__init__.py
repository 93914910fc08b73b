"""vLLM's vision tower on its own. It runs in an encoder."""
