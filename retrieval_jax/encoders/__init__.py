"""Encoders and their embeddings: loading, running, storing and exporting them."""
