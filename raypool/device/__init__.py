"""Code that runs on a GPU and needs only torch, so that it can be tested without Ray or vLLM."""
