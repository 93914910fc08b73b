"""Everything that touches vLLM's internals. A vLLM upgrade changes this package only."""
