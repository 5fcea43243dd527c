"""Evaluates a pre-trained encoder as a classifier, by a linear probe or by fine-tuning."""
