"""From raypool's config and command line to vLLM's."""
