# A text-only model that takes embeddings from its clients. See examples/client_embeddings.py.
model: HuggingFaceTB/SmolLM2-135M-Instruct
encoder: {backend: embeddings}
