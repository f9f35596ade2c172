"""A SavedModel's serving function as a Keras model, with variables of the right shapes and no stored values."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from google.protobuf.message import DecodeError

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.backends.tensorflow import internals as tf_internals
from floodmark.frontends.keras.built import Built
from floodmark.frontends.tracing.user_code import describe

MAX_GRAPH_BYTES = 128 * MIB
_TO_ONNX = "Export it to ONNX: python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
# Nothing is run, but constant folding evaluates an op whose inputs are known.
_REACH_OUTSIDE = ("File", "PyFunc", "ImmutableConst", "Save", "Restore", "Print", "Dataset", "Debug")


class Exported(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, function: object, captures: list[Any]) -> None:
        """Each capture is a constant's value or a variable's description."""
        super().__init__(name="serving_function", autocast=False)
        held = [self._variable(item) if hasattr(item, "trainable") else item for item in captures]
        self.captured = [item for item in held if isinstance(item, keras.Variable)]
        self.apply: Callable[[Any], Any] = lambda inputs: tf_internals.call_with_captures(
            function,
            inputs,
            [item.value.handle if isinstance(item, keras.Variable) else tf.constant(item) for item in held],
        )

    def _variable(self, saved: Any) -> Any:
        shape, dtype = tf.TensorShape(saved.shape).as_list(), tf.as_dtype(saved.dtype).name
        return self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False)

    def call(self, inputs: object) -> Any:
        return self.apply(keras.tree.flatten(inputs))


def load_exported(path: Path, trust: bool) -> Built:
    graph = _read(path)
    try:
        nodes, functions = graph.object_graph_def.nodes, graph.object_graph_def.concrete_functions
        signatures = _children(nodes[_children(nodes[0])["signatures"]])
        name = next(name for name in ("serving_default", *sorted(signatures)) if name in signatures)
    except (IndexError, KeyError, StopIteration):
        raise FloodmarkError(f"{path.parent} has no serving function of TensorFlow 2. {_TO_ONNX}") from None
    try:
        entry = nodes[signatures[name]].bare_concrete_function
        library = _reachable(graph.graph_def.library, entry.concrete_function_name, trust)
        loaded = tf_internals.load_functions(library, graph.object_graph_def)
        function = loaded[entry.concrete_function_name]
        captures = [_capture(nodes[index], graph) for index in functions[entry.concrete_function_name].bound_inputs]
        fed = zip(entry.argument_keywords, function.inputs, strict=False)
        inputs = [keras.Input(batch_shape=x.shape.as_list(), dtype=x.dtype.name, name=key) for key, x in fed]
        model = keras.Model(inputs, Exported(function, captures)(inputs), name="exported")
    except FloodmarkError:
        raise
    except Exception as error:
        raise FloodmarkError(f"{path.parent} does not load ({describe(error)}). {_TO_ONNX}") from error
    return Built(model, assumptions=[f"This is the exported function {name}, which has no layers to tell apart."])


def _read(path: Path) -> Any:
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise FloodmarkError(f"{path} is larger than {format_bytes(MAX_GRAPH_BYTES)}, the limit. {_TO_ONNX}")
    try:
        return tf_internals.SavedModel.FromString(path.read_bytes()).meta_graphs[0]
    except (DecodeError, IndexError):
        raise FloodmarkError(f"{path} is damaged or cut short. Save or download it again.") from None


def _children(node: tf.compat.v1.NodeDef) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}


def _reachable(library: Any, entry: str, trust: bool) -> Any:
    """Without the functions that save and restore the weights."""
    functions = {function.signature.name: function for function in library.function}
    kept, pending = type(library)(), [entry]
    while pending:
        function = functions.pop(pending.pop(), None)
        if function is None:
            continue
        kept.function.append(function)
        for node in function.node_def:
            if not trust and node.op[:2] != "__" and any(word in node.op for word in _REACH_OUTSIDE):
                raise FloodmarkError(
                    f"The graph's op {node.op} reaches outside it. If you trust the model, pass --trust."
                )
            pending += [node.op, *(f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))]
    return kept


def _capture(node: tf.compat.v1.NodeDef, graph: Any) -> Any:
    kind = node.WhichOneof("kind")
    if kind == "variable":
        return node.variable
    if kind != "constant":
        raise FloodmarkError(f"The exported graph uses a lookup table or another resource. {_TO_ONNX}")
    definition = next(item for item in graph.graph_def.node if item.name == node.constant.operation)
    tensor = definition.attr["value"].tensor
    if tf.TensorShape(tensor.tensor_shape).num_elements() > MAX_GRAPH_BYTES // 4:  # one value may stand for them all
        raise FloodmarkError(f"A constant of the graph is larger than {format_bytes(MAX_GRAPH_BYTES)}, the limit.")
    return tf.make_ndarray(tensor)
