"""vLLM's OpenAI layer, as it runs in a front end: without an engine, a tower or pixels."""
