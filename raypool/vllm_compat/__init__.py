"""What several processes need of vLLM: its config, errors, names and private parts."""
