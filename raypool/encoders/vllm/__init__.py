"""The default backend, which runs the model's own processor and tower as vLLM implements them."""
