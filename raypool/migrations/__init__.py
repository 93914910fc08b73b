"""What a pool needs in order to serve embeddings that another release or checkpoint stored."""
