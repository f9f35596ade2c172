"""Follows what a program does with TensorFlow itself."""
