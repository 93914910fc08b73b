"""From what a client sends to bytes, pixels and rows."""
