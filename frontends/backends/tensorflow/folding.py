"""Keeps a long TimeDistributed quick to trace.

Keras writes out every timestep of the wrapper. Here a long one is written out in groups of timesteps, each run as
one larger batch, which gives tensors of the same total size. What differs is that each real timestep, not each
group, yields a gradient of the whole sequence and of the weights; those tensors get a count.
"""

import re
from itertools import pairwise
from typing import Any

import keras
import tensorflow as tf

from floodmark.analyzer.graph.ops import Graph
from floodmark.frontends.keras import internals

LONGEST_WRITTEN_OUT = 128
GROUPS = 48
_FOR_LOOPS = 16, 3  # the same two for a layer that holds an RNN, each call of which is slow to trace
_GROUP_TAG = re.compile(r"steps_(\d+)_to_(\d+)")


def fold_long_wrappers(model: keras.Model) -> None:
    for layer in internals.all_layers(model):
        if type(layer) is keras.layers.TimeDistributed:
            vars(layer)["call"] = _grouped_call(layer)


def _grouped_call(wrapper: Any) -> Any:
    written_out, inner = wrapper.call, wrapper.layer
    has_loop = any(isinstance(layer, keras.layers.RNN) for layer in internals.all_layers(inner))
    longest, groups = _FOR_LOOPS if has_loop else (LONGEST_WRITTEN_OUT, GROUPS)

    def call(inputs: Any, training: Any = None, mask: Any = None) -> Any:
        batch, steps = inputs.shape[:2]
        if steps is None or batch is None or steps <= longest:
            return written_out(inputs, training=training, mask=mask)
        inputs, mask = _time_major(inputs), None if mask is None else _time_major(mask)
        outputs = []
        for start, stop in pairwise(steps * group // groups for group in range(groups + 1)):
            with tf.name_scope(f"steps_{start}_to_{stop}"):
                options = {"training": training} if internals.call_takes(inner, "training") else {}
                if mask is not None and internals.call_takes(inner, "mask"):
                    options["mask"] = tf.reshape(mask[start:stop], (-1, *mask.shape[2:]))
                outputs.append(inner.call(tf.reshape(inputs[start:stop], (-1, *inputs.shape[2:])), **options))
        joined = tf.concat(outputs, axis=0)
        return _time_major(tf.reshape(joined, (steps, batch, *joined.shape[1:])))

    return call


def _time_major(x: Any) -> Any:
    return tf.transpose(x, [1, 0, *range(2, len(x.shape))])


def count_grouped_gradients(graph: Graph) -> None:
    """A gradient that is summed over the groups stands for one from each timestep of its group."""
    producers = graph.producers()
    for op in graph.ops:
        if op.type == "AddN":
            groups = {t: _GROUP_TAG.findall(t.name) for t in op.inputs if t in producers}
            if len({found[0] for found in groups.values() if found}) > 1:
                for tensor, found in groups.items():
                    tensor.count = int(found[0][1]) - int(found[0][0]) if found else 1
