"""A torch.nn.Module as a Step. A copy with fake weights is run, so the module itself stays as it is."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as functional

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.torch import faking, internals, truths
from floodmark.frontends.backends.torch.card.values import stand_in
from floodmark.frontends.backends.torch.cuda.showing import as_on, compute_device
from floodmark.frontends.backends.torch.recorder import Recorder, recorder
from floodmark.frontends.backends.torch.residents import residents_of, tensor_of, weight_count_of
from floodmark.frontends.backends.torch.step import by_storage, graph_of, steady_step, warnings_of
from floodmark.frontends.tracing.patching import Original

_DEFAULT_BATCH = 32
_PRECISIONS = ("float32", "float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16")
_OPTIMIZERS = {name.lower(): name for name in "Adam AdamW SGD RMSprop Adagrad Adadelta Adamax NAdam RAdam".split()}
_SPARSE = "sparse_categorical_crossentropy"
_LOSSES = {"mse": "mse_loss", "mean_squared_error": "mse_loss", "mae": "l1_loss", "mean_absolute_error": "l1_loss"}
_LOSSES |= {_SPARSE: "cross_entropy", "cross_entropy": "cross_entropy", "categorical_crossentropy": "cross_entropy"}
_LOSSES |= {"binary_crossentropy": "binary_cross_entropy_with_logits"}


def model_step(module: torch.nn.Module, examples: tuple[Any, ...], settings: Settings) -> Step:
    with truths.choosing(is_turned=False) as choice:
        steps = [_step(module, examples, settings)]
    if choice.has_other:
        with truths.choosing(is_turned=True):
            steps.append(_step(module, examples, settings))
        steps.sort(key=lambda step: -step.graph.bytes_made())
        steps[0].alternatives = steps[1:]
    return steps[0]


def _step(module: torch.nn.Module, examples: tuple[Any, ...], settings: Settings) -> Step:
    with as_on(settings.card), recorder() as watch, watch.own_ledger():
        return _recorded(module, examples, settings, watch)


def _recorded(module: torch.nn.Module, examples: tuple[Any, ...], settings: Settings, watch: Recorder) -> Step:
    mode, precision = (
        settings.mode or "training",
        _one_of(settings.changes.precision or "float32", _PRECISIONS, "precision"),
    )
    dtype = settings.changes.precision if not precision.startswith("mixed") else None
    given = (*module.parameters(), *module.buffers())
    with internals.unwatched():
        module = copy.deepcopy(module, {id(x): stand_in(x, compute_device(), dtype) for x in given})
    for part in module.train(mode == "training").modules():
        if isinstance(part, torch.nn.RNNBase):
            part.flatten_parameters()
    batch, inputs = _inputs(module, examples, settings)
    for x in filter(faking.is_on_card, (*module.parameters(), *module.buffers(), *internals.leaves(inputs))):
        watch.ledger.note(x)
    loss_name = _one_of(settings.changes.loss or "mse", _LOSSES, "loss")
    kind = _OPTIMIZERS[_one_of((settings.changes.optimizer or "adam").lower(), _OPTIMIZERS, "optimizer")]
    optimizers = []
    labels: list[Any] = []
    if trains := mode == "training":
        if not (trained := [x for x in module.parameters() if x.requires_grad]):
            raise FloodmarkError("The module has no weight to train. Use --mode inference.")
        optimizers.append(getattr(torch.optim, kind)(trained))
    half, where = getattr(torch, precision.removeprefix("mixed_")), "cuda" if settings.card else "cpu"

    def step() -> Any:
        for layer in layers:
            layer.output_bytes, layer.output_shape = 0, None
        for optimizer in optimizers:
            optimizer.zero_grad()
        with torch.set_grad_enabled(trains), torch.autocast(where, half, enabled=precision.startswith("mixed")):
            y = module(*inputs)
            if not trains:
                return y
            with watch(role="loss"):
                loss = _loss(y, loss_name, labels)
        loss.backward()
        with watch(role="optimizer"):
            return optimizers[0].step()

    layers = mark_modules(module, watch)
    recording, graph = steady_step(watch, step, trains)
    fed = [
        (x, tensor_of(f"input_{at}", x, "inputs"))
        for at, x in enumerate(internals.leaves(inputs))
        if torch.is_tensor(x)
    ]
    fed += [(y, replace(tensor_of("labels", y, "inputs"), role="labels")) for y in labels]
    residents = by_storage(watch, [*residents_of([module], optimizers), *fed])
    graph = graph_of(watch, recording, graph, residents, layers[0].name)
    made = Step(graph, mode, batch, "torch_eager", layers=layers, cards=watch.ledger.card_use(None, graph))
    made.parameters, made.warnings = weight_count_of([module]), warnings_of(recording)
    made.input_shapes = {x.name: x.shape for _, x in fed if not x.role}
    if trains:
        made.trainer.optimizer, made.trainer.loss = kind, loss_name
        made.assumptions.append(
            f"The step is zero_grad, the module, {loss_name} on its first output, backward and {kind} "
            "(see --loss and --optimizer)."
        )
    return made


def _one_of(name: str, known: Any, what: str) -> str:
    if name not in known:
        raise FloodmarkError(f"For a torch.nn.Module, the {what} {name!r} is unknown. Use one of: {', '.join(known)}.")
    return name


def _inputs(module: torch.nn.Module, examples: tuple[Any, ...], settings: Settings) -> tuple[int, Any]:
    if not examples:
        first = next(
            (part for part in module.modules() if next(part.parameters(recurse=False), None) is not None), None
        )
        takes_ids = isinstance(first, torch.nn.Embedding | torch.nn.EmbeddingBag)
        floats = next((x.dtype for x in module.parameters() if x.is_floating_point()), torch.float32)
        batch, shapes = settings.sizes.batch or _DEFAULT_BATCH, settings.sizes.input_shapes.values()
        types = ("int64" if takes_ids and len(x) <= 1 else floats for x in shapes)
        return batch, [
            faking.fake((batch, *x), dtype, compute_device()) for x, dtype in zip(shapes, types, strict=True)
        ]
    given = next((x.shape[0] for x in internals.leaves(examples) if torch.is_tensor(x) and x.ndim), 1)
    batch = settings.sizes.batch or given

    def resized(x: Any) -> Any:
        return faking.fake((batch, *x.shape[1:]) if x.shape[:1] == (given,) else x.shape, x.dtype, compute_device())

    return batch, internals.map_only(torch.Tensor, resized, examples)


def _loss(outputs: object, name: str, labels: list[Any]) -> Any:
    """It makes the labels on the first call. An output with no axes is a loss already."""
    y = next(x for x in internals.leaves(outputs) if torch.is_tensor(x) and x.requires_grad)
    if not y.ndim:
        return y
    if name in (_SPARSE, "cross_entropy"):
        y = y.flatten(0, 1) if y.ndim == 3 else y  # a sequence has its classes last, and an image second
        labels[:] = labels or [faking.fake((y.shape[0], *y.shape[2:]), "int64", compute_device())]
    labels[:] = labels or [faking.fake(y.shape, y.dtype, compute_device())]
    return getattr(functional, _LOSSES[name])(y, labels[0])


def mark_modules(root: Any, watch: Recorder) -> list[Layer]:
    layers = []
    for name, module in root.named_modules():
        layers.append(layer := Layer(name or type(root).__name__, type(module).__name__))
        vars(module)["forward"] = partial(_call_as, layer, watch, module, module.forward)
    return layers


def _call_as(
    layer: Layer, watch: Recorder, module: torch.nn.Module, call: Original, /, *given: object, **named: object
) -> object:
    with watch(layer=layer.name):
        outputs = call(*given, **named)
    note_outputs(layer, module, outputs)
    return outputs


def note_outputs(layer: Layer, module: torch.nn.Module, outputs: object) -> None:
    """Only those of a module that has no others inside."""
    for y in filter(torch.is_tensor, internals.leaves(outputs) if next(module.children(), None) is None else ()):
        layer.output_bytes += y.numel() * y.element_size()
        layer.output_shape = layer.output_shape or tuple(y.shape)
