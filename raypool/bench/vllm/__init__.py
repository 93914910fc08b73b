"""The benchmark's code that runs inside vLLM's processes."""
