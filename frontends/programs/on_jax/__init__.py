"""Follows a program on JAX. Only the modules inside import it."""
