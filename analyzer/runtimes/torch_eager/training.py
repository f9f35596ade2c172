"""Turns an ONNX forward graph into a training step: a loss, the backward pass and the optimizer's update.

ONNX Runtime does not train. The step is modelled as PyTorch runs the same network, op by op.
"""

from __future__ import annotations

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.runtimes.onnxruntime.control import plan_control_flow
from floodmark.analyzer.runtimes.torch_eager.backward import Backward, is_real, mark_views, trainable_weights
from floodmark.analyzer.settings import Settings

# An optimizer's slots, and the temporaries of its update, each as large as the weight.
_OPTIMIZERS = {
    "sgd": (0, 0),
    "adam": (2, 2),
    "adamw": (2, 2),
    "nadam": (2, 2),
    "adamax": (2, 1),
    "adadelta": (2, 2),
    "lamb": (2, 2),
    "ftrl": (2, 2),
    "rmsprop": (1, 1),
    "adagrad": (1, 1),
    "lion": (1, 1),
}
_SPARSE, _ONE_HOT = "sparse_categorical_crossentropy", "categorical_crossentropy"
_ELEMENTWISE = ("mean_squared_error", "mean_absolute_error", "binary_crossentropy", "huber")
_LOSSES = {name.replace("_", ""): name for name in (_SPARSE, _ONE_HOT, *_ELEMENTWISE)}
_LOSSES |= {"mse": _ELEMENTWISE[0], "mae": _ELEMENTWISE[1]}


def make_training_step(step: Step, settings: Settings) -> None:
    graph = step.graph
    step.trainer.optimizer = (settings.changes.optimizer or "adam").lower()
    if step.trainer.optimizer not in _OPTIMIZERS:
        raise FloodmarkError(f"For an ONNX model, --optimizer is one of: {', '.join(_OPTIMIZERS)}.")
    for op in graph.walk():
        op.requested = settings.compute_device  # the kernels differ in what they save
    plan_control_flow(graph)
    mark_views(graph)
    weights = trainable_weights(graph)
    backward = Backward(graph, weights)
    scores = next((tensor for tensor in graph.outputs if is_real(tensor) and tensor in backward.varying), None)
    if scores is None:
        raise FloodmarkError(
            "No output of the model depends on floating-point weights, so it cannot be trained. Use --mode inference."
        )
    step.trainer.loss = _loss_name(settings.changes.loss, scores)
    loss = _add_loss(graph, scores, step.trainer.loss, backward)
    backward.run(loss)
    graph.outputs = [loss]
    for weight in weights:
        if weight in backward.gradients:
            _add_update(graph, weight, backward.gradients[weight], step.trainer.optimizer)
    for op in graph.walk():
        op.requested = None
    step.assumptions += _assumptions(step, settings, scores)
    if backward.unlisted:
        step.warnings.append(
            f"No gradient rule is known for {', '.join(backward.unlisted)}: "
            "it is taken to read all inputs and the output."
        )


def _loss_name(asked: str | None, scores: Tensor) -> str:
    if asked is None:
        return _SPARSE if len(scores.shape) in (2, 3) and scores.shape[-1] > 1 else _ELEMENTWISE[0]
    if (key := asked.lower().replace("_", "")) not in _LOSSES:
        raise FloodmarkError(f"For an ONNX model, --loss is one of: {', '.join((_SPARSE, _ONE_HOT, *_ELEMENTWISE))}.")
    return _LOSSES[key]


def _add_loss(graph: Graph, scores: Tensor, name: str, backward: Backward) -> Tensor:
    layer = next((op.layer for op in reversed(graph.ops) if scores in op.outputs), "")

    def add(op: str, inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        result = Tensor(f"loss/{op}", shape, scores.dtype)
        graph.ops.append(Op(result.name, op, inputs, [result], layer, role="loss"))
        backward.varying.add(result)
        return result

    classes = 1 if len(scores.shape) > 3 else -1  # images have their channels first
    rows = (*scores.shape[:classes], *scores.shape[classes:][1:])
    labels = Tensor("labels", *((rows, "int64") if name == _SPARSE else (scores.shape, scores.dtype)), "inputs")
    labels.role = "labels"
    graph.inputs.append(labels)
    if name in _ELEMENTWISE:
        return add("ElementwiseLoss", [scores, labels], ())
    last = next((op for op in graph.ops if scores in op.outputs), None)
    logits = last.inputs[0] if last and last.type in ("Softmax", "LogSoftmax") else scores  # as Keras does
    logarithms = add("LogSoftmax", [logits], scores.shape)
    if name == _SPARSE:
        return add("NegativeLogLikelihoodLoss", [logarithms, labels], ())
    return add("ReduceSum", [add("Mul", [logarithms, labels], scores.shape)], ())


def _add_update(graph: Graph, weight: Tensor, gradient: Tensor, optimizer: str) -> None:
    count, temporaries = _OPTIMIZERS[optimizer]
    slots = [
        Tensor(f"{weight.name}:slot{n}", weight.shape, weight.dtype, "optimizer_state", weight.layer)
        for n in range(count)
    ]
    update = Op(
        f"{weight.name}/update", f"Apply{optimizer.title()}", [weight, gradient, *slots], [], weight.layer, "update"
    )
    update.role, update.plan.scratch = "optimizer", temporaries * weight.nbytes
    graph.inputs += slots
    graph.ops.append(update)
    graph.outputs.append(gradient)  # it stays in `.grad` until the next step clears it


def _assumptions(step: Step, settings: Settings, scores: Tensor) -> list[str]:
    found = ["ONNX Runtime does not train: the step is modelled as PyTorch would run the same network, op by op."]
    if settings.changes.optimizer is None:
        found.append("The optimizer is taken to be Adam (see --optimizer).")
    if settings.changes.loss is None:
        found.append(f"The loss is taken to be {step.trainer.loss} on the output {scores.name} (see --loss).")
    if not any(op.type in ("Dropout", "BatchNormalization") for op in step.graph.walk()):
        found.append(
            "An export for inference has no Dropout, and folds BatchNormalization into convolutions. If the network "
            "has them, training takes more: export it in training mode."
        )
    return found
