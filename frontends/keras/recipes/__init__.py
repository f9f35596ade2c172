"""Functions that change a Keras model. The analysis calls them, and the advice prints their source to paste.

So each recipe stands alone, and imports nothing of floodmark's.
"""

import ast
from importlib.resources import files

from floodmark.analyzer.graph.step import BackendName
from floodmark.frontends.frameworks.backend import backend_named


def source_of(recipe: str) -> str:
    """Without the module's docstring. Reading it needs no TensorFlow."""
    text = files(__name__).joinpath(f"{recipe}.py").read_text(encoding="utf-8")
    return "\n".join(text.splitlines()[ast.parse(text).body[0].end_lineno :]).strip()


def for_backend(recipe: str, backend: BackendName | None) -> str:
    """For "recomputed" and "chunk_head". TensorFlow needs a tape of its own to keep the order that saves the memory."""
    return recipe if backend and not backend_named(backend).has_graph_mode else f"{recipe}_by_tape"
