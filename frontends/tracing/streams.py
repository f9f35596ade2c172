"""What can be told of a stream of batches without drawing them all."""

import sys
from typing import Any

from floodmark.frontends.tracing.specs import leaves

MOST_BATCHES, MOST_SECONDS = 10_000, 10  # of a stream that are looked through


def is_regular(stream: object) -> bool:
    """Whether its first batch is known to be its largest."""
    if (tf := sys.modules.get("tensorflow")) is None or not isinstance(stream, tf.data.Dataset):
        return False
    specs = leaves(stream.element_spec)
    return all(isinstance(x, tf.TensorSpec) and x.shape.rank is not None and None not in x.shape[1:] for x in specs)


def length_of(stream: Any) -> int | None:
    try:
        return len(stream)
    except (TypeError, NotImplementedError, ValueError):
        return None
