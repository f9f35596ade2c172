"""Repeating an optimizer's update gives the graph that TensorFlow traces by itself."""

import contextlib

import keras
import pytest
import tensorflow as tf

import floodmark
from floodmark.frontends.backends.tensorflow import internals, updates

OPTIMIZERS = [
    *({"class_name": name, "config": {}} for name in (*updates._ALIKE, "Lamb")),
    {"class_name": "Adam", "config": {"amsgrad": True, "clipnorm": 1, "use_ema": True, "weight_decay": 0.1}},
    {"class_name": "Adam", "config": {"gradient_accumulation_steps": 2}},
    {"class_name": "RMSprop", "config": {"momentum": 0.9, "centered": True}},
    {"class_name": "SGD", "config": {"momentum": 0.9, "nesterov": True}},
]


@pytest.mark.parametrize("given", OPTIMIZERS, ids=str)
def test_the_graph_is_the_same_with_fewer_traces(given, monkeypatch):
    layers = [keras.layers.Embedding(4, 4), *(keras.layers.Dense(width) for width in (4, 1, 7, 1, 3, 5))]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    optimizer, traced = getattr(keras.optimizers, given["class_name"])(**given["config"]), []
    optimizer.build(model.trainable_variables)
    repeat = updates._repeat
    monkeypatch.setattr(updates, "_repeat", lambda *arguments: traced.append(repeat(*arguments)))

    def step():
        with tf.GradientTape() as tape:
            y = model(tf.zeros((3, 2), "int32"))
        optimizer.apply(tape.gradient(y, model.trainable_variables), model.trainable_variables)

    def described(graph):
        nodes = []
        for op in graph.get_operations():
            attributes = {
                name: str(x)
                for name, x in op.node_def.attr.items()
                if not x.HasField("func") and "gradient_op" not in name
            }
            nodes.append(
                (op.name, op.type, [x.name for x in op.inputs], {x.name for x in op.control_inputs}, attributes)
            )
            nodes += [described(branch) for branch in (op._true_graph, op._false_graph)] if op.type == "If" else []
        return (
            nodes,
            [(id(outer), inner.name) for outer, inner in graph.captures if not tf.is_symbolic_tensor(outer)],
            len(graph.variables),
        )

    graphs = []
    for way in (contextlib.nullcontext(), updates.repeated([optimizer])):
        with way:
            graphs.append(described(internals.traced(step, [])))
    assert graphs[0] == graphs[1]
    assert len(traced) >= (0 if given["class_name"] == "Lamb" else 4)  # at least two kernels and two biases


@pytest.mark.parametrize("precision", [None, "mixed_float16"])
def test_under_xla_the_report_is_that_of_tracing_each_update(precision, monkeypatch):
    def build():
        return keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(width) for width in (512, 8, 256))])

    quick = floodmark.analyze(build, device="T4", precision=precision).to_dict()
    monkeypatch.setattr(updates, "_ALIKE", [])
    assert quick == floodmark.analyze(build, device="T4", precision=precision).to_dict()
