"""Nearest-neighbor search over plain arrays: exact, ScaNN and FAISS."""
