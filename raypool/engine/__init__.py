"""The engine actor, which runs vLLM's language model and splices embeddings into its prompts."""
