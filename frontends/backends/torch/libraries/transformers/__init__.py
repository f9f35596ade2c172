"""Transformers: its weights, kernels, generation and Trainer."""
