"""The changes that can be tried on a Keras model, as values. `editing` applies them, and the advice prints them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from floodmark.analyzer.settings import Edit

# The literal arguments to compile the changed model with, such as its metrics. None for inference, which needs none.
CompileArguments = Mapping[str, object] | None
AS_BEFORE = "as before"  # stands for an argument that holds objects, such as metrics, and so is no literal


class ForTheBuilder(Edit):
    """A choice that the model's builder reads itself."""


@dataclass(frozen=True)
class UseOptimizer(Edit):
    name: Literal["RMSprop", "SGD"]
    arguments: CompileArguments


@dataclass(frozen=True)
class AccumulateGradients(Edit):
    steps: int
    arguments: CompileArguments


@dataclass(frozen=True)
class TurnXlaOff(Edit):
    arguments: CompileArguments


@dataclass(frozen=True)
class UseSparseLoss(Edit):
    softmax_layer: str | None  # which is to give logits instead
    arguments: CompileArguments


@dataclass(frozen=True)
class Unwrap(Edit):
    names: tuple[str, ...]
    arguments: CompileArguments


@dataclass(frozen=True)
class Pool(Edit):
    names: tuple[str, ...]
    axes: int
    arguments: CompileArguments


@dataclass(frozen=True)
class Reconfigure(Edit):
    names: tuple[str, ...]
    wanted: Mapping[str, object]
    batch_shape: tuple[int, ...] | None
    arguments: CompileArguments


@dataclass(frozen=True)
class Recompute(Edit):
    stretches: tuple[tuple[str, str], ...]  # the first and last layer of each
    arguments: CompileArguments


@dataclass(frozen=True)
class ChunkHead(Edit):
    name: str
    chunks: int
