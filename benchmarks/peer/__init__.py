"""The PyTorch and FAISS baselines. They run in their own virtual environment."""
