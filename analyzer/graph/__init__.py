"""A step as the simulation holds it: ops, tensors and layers, and the passes that work on any graph."""
