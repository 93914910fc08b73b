"""Thin Ray shells. Those that need torch or vLLM import it late, once they are placed."""
