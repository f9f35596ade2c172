"""Scales a hand-written step to another batch. The program runs once, so it cannot be followed at that one."""

from floodmark.analyzer.graph.ops import RELEASE, Graph, Shape, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.units import byte_size

# These sum over the samples, so what they read is per sample even where it is shaped like a weight.
_CONTRACTIONS: tuple[str, ...] = ("MatMul", "Einsum", "BackpropFilter", "Sum", "BiasAddGrad", "FusedBatchNormGrad")
_CONTRACTIONS += ("mm", "sum", "convolution_backward", "norm_backward", "dense_backward", "rnn_backward")
_OF_VARIABLES = ("weights", "optimizer_state", "scratch")


def resize(step: Step, batch: int) -> None:
    """A tensor is per sample if the batch divides one of its axes, unless it is made from or for the weights."""
    graph, old = step.graph, step.batch
    if batch == old:
        return
    step.assumptions.append(f"The step was followed at batch {old:,}, and its tensors are scaled from there.")
    weights = {shape for x in graph.inputs if x.category == "weights" for shape in (x.shape, x.shape[::-1])}
    from_samples, for_weights = _from_samples(graph), _for_weights(graph, weights)
    inner = {x for body in graph.nested()[1:] for x in (*body.inputs, *body.producers())}
    fed = (x for x in graph.inputs if x.category == "inputs" and x.shape[:1] == (old,))
    for tensor in (*fed, *graph.producers(), *inner):
        is_shape = tensor.value is not None and len(tensor.shape) == 1
        per_sample = tensor in from_samples or (tensor.shape not in weights and (old > 1 or tensor in inner))
        if per_sample and tensor not in for_weights and not is_shape:
            tensor.shape, tensor.value = _scaled(tensor.shape, old, batch), None
            tensor.nbytes = byte_size(tensor.shape, tensor.dtype)
    for layer in step.layers:
        layer.output_bytes = layer.output_bytes * batch // old
        layer.output_shape = layer.output_shape and _scaled(layer.output_shape, old, batch)
    step.batch = batch


def _scaled(shape: Shape, old: int, new: int) -> Shape:
    axis = shape.index(old) if old in shape else next((at for at, size in enumerate(shape) if size % old == 0), None)
    return shape if axis is None else (*shape[:axis], shape[axis] // old * new, *shape[axis + 1 :])


def _from_samples(graph: Graph) -> set[Tensor]:
    found = {x for x in graph.inputs if x.category not in _OF_VARIABLES}
    for op in graph.ops:
        found.update(y for y in op.outputs if y.role == "earlier")
        spreads_loss = op.phase == "backward" and op.type in ("Tile", "BroadcastTo")  # a mean's gradient
        if not found.isdisjoint(op.inputs) or "Random" in op.type or spreads_loss:
            found.update(op.outputs)
    return found


def _for_weights(graph: Graph, weights: set[Shape]) -> set[Tensor]:
    """Gradients of weights, and the temporaries of their update."""
    found: set[Tensor] = set()
    read_per_sample: set[Tensor] = set()
    for op in reversed(graph.ops):
        is_late = op.phase != "forward"
        candidates = (y for y in op.outputs if y.shape in weights and (is_late or y.category == "gradients"))
        found.update(y for y in candidates if op.phase == "update" or y not in read_per_sample)
        sums = any(word in op.type for word in _CONTRACTIONS)
        is_norm = is_late and not any(y.shape for y in op.outputs)  # as for clipping
        if op.type != RELEASE and op.phase != "update" and not is_norm and (sums or not found.issuperset(op.outputs)):
            read_per_sample.update(op.inputs)
    return found
