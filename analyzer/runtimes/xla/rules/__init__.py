"""How each op of TensorFlow or JAX is written in HLO, as the framework's own bridge to XLA writes it.

A rule takes the builder, the op and its inputs. It returns the outputs, in any shape with the right size.
"""

from collections.abc import Callable, Sequence

from floodmark.analyzer.graph.ops import Op
from floodmark.analyzer.runtimes.xla.builder import Builder
from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.runtimes.xla.rules import arithmetic, images, jax, jax_images, lists, movement, products

Rule = Callable[[Builder, Op, list[Instruction]], Instruction | Sequence[Instruction]]

_MODULES = arithmetic, images, lists, movement, products, jax, jax_images
RULES: dict[str, Rule] = {
    op_type: rule for module in _MODULES for op_types, rule in module.RULES.items() for op_type in op_types.split()
}
