"""What the name of a dimension tells."""


def least_size(dimension: str) -> int:
    """Only a key-value cache may be empty, as it is before the first token."""
    return 0 if "past" in dimension.lower() or "cache" in dimension.lower() else 1
