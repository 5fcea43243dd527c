"""The training loop that all trainers share: compilation, input, logs, checkpoints and resume."""
