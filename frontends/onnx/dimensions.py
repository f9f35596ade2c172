"""The least size of a symbolic dimension, by its name."""


def least_size(dimension: str) -> int:
    """A key-value cache may be empty, as it is before the first token, and so may a sequence of tensors."""
    return 0 if "past" in dimension.lower() or "cache" in dimension.lower() or dimension.endswith(".length") else 1
