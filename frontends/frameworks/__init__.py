"""What is known of TensorFlow, JAX and PyTorch without importing them."""
