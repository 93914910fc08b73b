"""vLLM's engine without a tower. It runs in an engine actor and its children."""
