"""Reads and decodes the media that clients send: images, documents, video, audio and embeddings."""
