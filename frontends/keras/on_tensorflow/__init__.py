"""Keras on TensorFlow: its step is traced into a TensorFlow graph."""
