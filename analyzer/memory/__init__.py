"""What a step needs beyond its live tensors: the allocator's pool, the process, and the arrays in RAM."""
