"""Embedding, classifying and scoring, on vLLM's handlers for pooling models."""
