"""The pool's one router, which caches embeddings and batches the items that are not cached."""
