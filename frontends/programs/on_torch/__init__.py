"""Follows a program on PyTorch. Only the modules inside import it."""
