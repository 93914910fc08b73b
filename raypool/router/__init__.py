"""The router: one for the pool. It caches rows, and batches what is missing."""
