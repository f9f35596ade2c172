"""What tracing a Keras model takes on every backend: building, compiling, feeding and editing it."""
