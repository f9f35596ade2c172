"""How a runtime takes part in reading an ONNX model, without either side importing the other."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from floodmark.analyzer.graph.step import RuntimeName, Step
from floodmark.analyzer.onnx_ir.net import Fact, Model, Node, Pool

# What inference and rewrites raise for a node whose inputs are unknown or do not suit it. A TypeError is no such thing.
MISMATCH = (ValueError, LookupError, ArithmeticError)


class Inference(Protocol):
    """Shape inference for one node, which the frontend has from the onnx package."""

    pool: Pool

    def outputs(self, node: Node, inputs: Sequence[Fact], with_values: bool = False) -> list[Fact]: ...

    def dtype(self, code: int) -> str | None:
        """The name of an element type, from its number in ONNX."""


class Passes(Protocol):
    runtime: RuntimeName
    version: str

    @property
    def key(self) -> Hashable:
        """Equal for passes whose `rewrite` does the same."""

    def rewrite(self, model: Model, inference: Inference) -> None:
        """Changes the model as the runtime does when it loads it. It sees static shapes only, so it serves any size."""

    def complete(self, step: Step) -> None:
        """Adds what the runtime computes beyond the model, once the sizes are known."""
