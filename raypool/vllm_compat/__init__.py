"""The parts of vLLM that several processes share: its config, errors, names and private API."""
