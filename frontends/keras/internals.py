"""Every private name of TensorFlow and Keras that floodmark uses. A new version is ported here, and only here.

Ruff refuses such names in any other module, and tests/frontends/test_internals.py has a test for each of these.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend, ops
from keras.src.backend.common import global_state
from keras.src.legacy import backend as legacy_backend
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_data_adapter
from keras.src.utils import file_utils, python_utils
from tensorflow.core.protobuf import device_properties_pb2, saved_model_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.pyct import loader
from tensorflow.python.eager import context, core, execute
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import config, func_graph, op_def_library
from tensorflow.python.framework import ops as graph_ops
from tensorflow.python.grappler import cluster, tf_optimizer
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.saved_model import function_deserialization

from floodmark.frontends.patching import Hook

rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")  # in Keras 3.8, a function of that name hides it

# Functions that are replaced.

AUTO_JIT: Hook = keras.Model, "_resolve_auto_jit_compile"
HAS_GPU: Hook = rnn, "_is_gpu_available"
# In newer versions of Keras a convolution asks this, to transpose channels_first for the CPU.
LACKS_GPU: tuple[Hook, ...] = tuple(
    (module, "_cpu_only")
    for name in ("nn", "ops.nn")
    if hasattr(module := sys.modules.get(f"keras.src.backend.tensorflow.{name}"), "_cpu_only")
)
DOWNLOAD: Hook = file_utils, "get_file"
SAVES: tuple[Hook, ...] = (
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (legacy_h5_format, "save_model_to_hdf5"),
    (keras.Model, "export"),
)
MAKE_VARIABLE: Hook = resource_variable_ops.ResourceVariable, "__init__"
FAST_OP: Hook = pywrap_tfe, "TFE_Py_FastPathExecute"  # raising TakeSlowPath sends the op to RUN_OP
RUN_OP: Hook = execute, "execute"
CALL_FUNCTION: Hook = concrete_function.ConcreteFunction, "_call_flat"
ADD_OP: Hook = func_graph.FuncGraph, "_create_op_internal"
TO_NUMPY: Hook = graph_ops.EagerTensor, "_numpy"
COPY_TO_DEVICE: Hook = graph_ops.EagerTensor, "_copy_nograd"  # as by tensor.gpu()
LOAD_CONVERTED_CODE: Hook = loader, "load_source"  # AutoGraph's, through a temporary file

# Classes and modules.

EagerTensor = graph_ops.EagerTensor
TakeSlowPath = core._FallbackException
UninitializedVariable = resource_variable_ops.UninitializedVariable
SavedModel = saved_model_pb2.SavedModel
KERAS_2_BACKEND = legacy_backend
OP_MODULES = ops.numpy, ops.nn, ops.math, ops.linalg, ops.core
CACHES_OF_A_MODEL = "train_function", "test_function", "predict_function", "history", "_eval_epoch_iterator"
LAYER_NUMBERS = "object_name_uids"
STATE_OF_A_SESSION = LAYER_NUMBERS, "global_seed_generator", "name_scope_stack", "uninitialized_variables"

# Keras 3 and Keras 2.


def is_keras_2(item: object) -> bool:
    return any(base.__module__.startswith("tf_keras.") for base in type(item).__mro__)


def keras_of(item: object) -> Any:
    return sys.modules["tf_keras"] if is_keras_2(item) else keras


def all_layers(layer: Any) -> list[Any]:
    """Itself first, and then all that it holds at any depth."""
    return list(layer._flatten_layers())


def own_layers(layer: Any) -> list[Any]:
    """One level deep, with the input layer that Sequential.layers hides."""
    return list(layer._flatten_layers(include_self=False, recursive=False) if is_keras_2(layer) else layer._layers)


def inputs_of_calls(operation: Any, call: int | None = None) -> list[Any]:
    """The symbolic tensors that a layer was called on: in one call, or in all."""
    nodes = operation._inbound_nodes if call is None else operation._inbound_nodes[call : call + 1]
    return [x for node in nodes for x in (node.keras_inputs if is_keras_2(operation) else node.input_tensors)]


def origin(x: Any) -> tuple[Any, int] | None:
    """The layer or operation that made a symbolic tensor, and in which of its calls."""
    history = getattr(x, "_keras_history", None)
    return history and (history[0], history[1])


def symbolic_inputs(model: Any) -> Any:
    """As nested in the model's definition. None for a subclassed model."""
    inner = getattr(model, "_functional", None) or model  # a Sequential model wraps a Functional one
    return getattr(inner, "_nested_inputs" if is_keras_2(model) else "_inputs_struct", None)


def symbolic_outputs(model: Any) -> Any:
    return getattr(model, "_nested_outputs" if is_keras_2(model) else "_outputs_struct", None)


def shapes_built_for(layer: Any) -> Any:
    if is_keras_2(layer):
        shape = layer._build_input_shape
        return tuple(shape) if isinstance(shape, tf.TensorShape | tuple) else None
    return next(iter((layer._build_shapes_dict or {}).values()), None)


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "_is_compiled" if is_keras_2(model) else "compiled", False))


def compile_options(model: Any) -> dict[str, Any]:
    """What `compile` was last given. It is the model's own record."""
    saved = getattr(model, "_compile_config", None)
    return saved.config if saved else {}


def jit_setting(model: Any) -> object:
    """As stored, without the property's conversion."""
    return getattr(model, "_jit_compile", None)


def set_jit(model: Any, setting: object) -> None:
    vars(model)["_jit_compile"] = setting


def loss_method(model: Any) -> str:
    return "compute_loss" if is_keras_2(model) else "_compute_loss"


def opts_into_cudnn(layer: Any) -> bool:
    """For an LSTM or GRU of Keras 2."""
    return bool(layer._could_use_gpu_kernel)


def refuse_cudnn(layer: Any) -> None:
    vars(layer)["_could_use_gpu_kernel" if is_keras_2(layer) else "use_cudnn"] = False


# Keras 3.


def thread_state() -> dict[str, Any]:
    state: dict[str, Any] = vars(global_state.GLOBAL_STATE_TRACKER)
    return state


def forget_metrics(model: Any) -> None:
    model._compile_metrics = None


def build_for(model: Any, batch: Any, with_slots: bool) -> None:
    """Makes the weights and metrics, as `fit` does first."""
    optimizer = model.optimizer
    vars(model)["optimizer"] = optimizer if with_slots else None
    try:
        model._symbolic_build(data_batch=batch)
    finally:
        vars(model)["optimizer"] = optimizer


def output_spec(model: Any, inputs: Any) -> Any:
    return backend.compute_output_spec(model, inputs)


def call_takes(layer: Any, argument: str) -> bool:
    """For "training" and "mask"."""
    return bool(getattr(layer, f"_call_has_{argument}_arg"))


def set_scope_name(layer: Any, name: str) -> None:
    """The name of the TensorFlow scope around this one layer's calls. Its variables keep their paths."""
    open_scope = layer._open_name_scope

    def renamed() -> Any:
        scope = open_scope()
        scope._tf_name_scope = tf.name_scope(name)
        return scope

    vars(layer)["_open_name_scope"] = renamed


def retype_variables(layer: Any, dtype: str) -> None:
    """Normalisation layers keep float32 variables, which they do not cast, under a half-precision policy."""
    for variable in layer._trainable_variables + layer._non_trainable_variables:
        if variable._autocast and variable.dtype == layer.variable_dtype != dtype:
            variable._dtype, variable._value = dtype, None
            variable._initialize_with_initializer(keras.initializers.Zeros())


def shape_to_initialize(initial_value: Any) -> tuple[int, ...] | None:
    """Before Keras 3.9, tf.Variable is given no shape, only a closure over the Keras variable."""
    cells = (cell.cell_contents for cell in getattr(initial_value, "__closure__", None) or ())
    return next((tuple(item.shape) for item in cells if isinstance(item, keras.Variable)), None)


def cudnn_takes(activation: Any, recurrent_activation: Any) -> bool:
    return bool(rnn._do_lstm_arguments_support_cudnn(activation, recurrent_activation, unroll=False, use_bias=True))


def are_arrays(data: Any) -> bool:
    return bool(array_data_adapter.can_convert_arrays(data))


def as_fit_reads(*data: Any, **options: Any) -> Any:
    """The tf.data.Dataset that `fit` makes of x, y and sample weights."""
    return data_adapters.get_data_adapter(*data, **options).get_tf_dataset()


def unpickled(function: tuple[Any, ...], names: dict[str, Any]) -> Any:
    return python_utils.func_load(function, globs=names)


# TensorFlow.


def is_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


def traced(function: Callable[..., Any], signature: list[Any]) -> Any:
    """Its FuncGraph, without AutoGraph, and without tf.function's second trace for new variables."""
    return func_graph.func_graph_from_py_func("step", function, None, None, signature=signature)


def forget_gradient(name: str) -> None:
    graph_ops._gradient_registry._registry.pop(name, None)


def add_op(graph: Any, op_type: str, inputs: list[Any], attrs: dict[str, Any]) -> Any:
    return graph._create_op_internal(op_type, inputs, name="op", attrs=attrs)


def run_op(op_type: str, outputs: int, inputs: list[Any], attrs: tuple[Any, ...]) -> Any:
    """Past any replacement of RUN_OP."""
    return execute.quick_execute(op_type, outputs, inputs, attrs, context.context())


def attribute(value: Any, definition: Any) -> Any:
    """The AttrValue for one of an eager op's attributes."""
    return op_def_library.value_to_attr_value(value, definition.type, definition.name)


def function_named(name: str) -> Any:
    """Its FunctionDef, or None if the name is no function's."""
    return context.context().get_function_def(name) if context.context().has_function(name) else None


def is_jit_compiled(function: Any) -> bool:
    return bool(function.function_def.attr["_XlaMustCompile"].b)


def keras_2_download() -> Hook:
    return importlib.import_module("tf_keras.src.utils.data_utils"), "get_file"


def describe_handle(handle: Any, shape: tuple[int, ...], dtype: Any) -> None:
    handle_data_util.set_handle_data(handle, handle_data_util.create_handle_data(tf.TensorShape(shape), dtype))


def grappler(options: Any, item: Any, devices: dict[str, dict[str, Any]]) -> Any:
    named = [device_properties_pb2.NamedDevice(name=name, properties=facts) for name, facts in devices.items()]
    return tf_optimizer.OptimizeGraph(options, item, verbose=False, cluster=cluster.Cluster(devices=named))


def load_functions(library: Any, objects: Any) -> Any:
    return function_deserialization.load_function_def_library(library, objects)


def call_with_captures(function: Any, inputs: list[Any], captures: list[Any]) -> Any:
    return function._call_flat(inputs, captures)
