"""What runs on a GPU and needs only torch, so that it is tested on a box without Ray or vLLM."""
