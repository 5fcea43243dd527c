"""Reference operations, and their CPU and accelerator implementations."""
