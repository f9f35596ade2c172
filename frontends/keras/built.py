"""What each way of giving a Keras model comes down to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from floodmark.analyzer.graph import Tensor
from floodmark.analyzer.settings import Settings


@dataclass
class Built:
    """A fresh model that tracing may change, and what came with it."""

    model: Any
    dims: dict[str, int] = field(default_factory=dict)  # the builder's integer arguments, as used
    batch: int | None = None  # from a call of fit
    data: tuple[Any, ...] | None = None  # (x,), (x, y) or (x, y, weights): nests of tf.TensorSpec, with a batch axis
    evaluates: bool = False  # its inference is a test step, with labels, loss and metrics
    is_distributed: bool = False  # it was made under a tf.distribute strategy
    dataset: tuple[Tensor, ...] = ()
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


# Called once for each trace, with TensorFlow imported and large variables left unallocated.
Builder = Callable[[Settings], Built]
