"""Makes the choices that Keras would make on the machine in question, whatever this one has."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.placement import layer_devices
from floodmark.analyzer.graph.step import Layer, RuntimeName
from floodmark.analyzer.hardware.devices import HOST, Card
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.tensorflow import internals as tf_internals
from floodmark.frontends.backends.tensorflow.tags import Tags
from floodmark.frontends.frameworks.versions import keras_version
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.compiling import AUTO, reopen_jit
from floodmark.frontends.keras.recurrent import (
    note_obstacles,
    obstacles_at_creation,
    obstacles_to_cudnn,
    recurrent_layers,
)
from floodmark.frontends.tracing.patching import wrapped_here


@dataclass(frozen=True)
class Choice:
    runtime: RuntimeName
    card: Card | None = None
    moved: tuple[str, ...] = ()  # the layers placed on the CPU
    reasons: tuple[str, ...] = ()

    @property
    def cudnn(self) -> bool:
        """For the layers that qualify."""
        return self.card is not None and self.runtime == "tensorflow"


@contextlib.contextmanager
def jit_left_open() -> Iterator[None]:
    """Models compiled or loaded inside keep jit_compile="auto" undecided."""

    def load(from_config: Any, model: keras.Model, config: Any) -> None:
        from_config(model, config)
        reopen_jit(model)

    with (
        wrapped_here(tf_internals.AUTO_JIT, lambda *_: AUTO),
        wrapped_here((keras.Model, "compile_from_config"), load),
    ):
        yield


@contextlib.contextmanager
def as_on(card: Card | None, cudnn: bool) -> Iterator[None]:
    """Layers traced inside take cuDNN or not, and work around the CPU's kernels only without a card."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(wrapped_here(tf_internals.HAS_GPU, lambda _: cudnn))
        for hook in tf_internals.LACKS_GPU:
            undo.enter_context(wrapped_here(hook, lambda _: card is None))
        yield


def choose_runtime(settings: Settings, compilable: bool = True) -> RuntimeName:
    """The one asked for, or TensorFlow's own choice."""
    return settings.runtime or ("xla" if settings.card and compilable else "tensorflow")


def choose(model: keras.Model, tags: Tags, settings: Settings, is_distributed: bool) -> Choice:
    """As Keras's `compile`, LSTM and GRU do."""
    recurrent = recurrent_layers(tags)
    note_obstacles(recurrent, _obstacles_to_cudnn)
    if settings.card is None:
        return Choice(choose_runtime(settings))
    devices = layer_devices((layer.name for layer in tags.layers), settings.spread.place)
    moved = tuple(name for name, device in devices.items() if device == HOST)
    if moved and settings.runtime == "xla":
        raise FloodmarkError("XLA compiles a step for one device. With --place, use --runtime tensorflow.")
    if (settings.spread.gpus or 1) > 1 and settings.runtime == "xla":
        raise FloodmarkError("Keras does not compile a step with XLA under MirroredStrategy. Leave out --runtime xla.")
    is_distributed = is_distributed or (settings.spread.gpus or 1) > 1
    hindrance = "it is under MirroredStrategy" if is_distributed else _hindrance_to_xla(model, recurrent, moved)
    runtime = choose_runtime(settings, compilable=not hindrance)
    reasons = [_runtime_reason(settings.runtime, hindrance, keras_version(model))]
    if settings.runtime != "xla":
        reasons += _cudnn_reasons(recurrent, moved)
    for layer, record in recurrent.items():
        if record.name in moved or runtime == "xla":
            tf_internals.refuse_cudnn(layer)  # where it is True, Keras would refuse to trace
    return Choice(runtime, settings.card, moved, tuple(reasons))


def _runtime_reason(asked: RuntimeName | None, hindrance: str | None, version: str) -> str:
    if asked == "xla":
        caveat = f" {version} itself would not use it: {hindrance}." if hindrance else ""
        return f"The step is compiled by XLA, as asked.{caveat}"
    if asked:
        return "The step runs on TensorFlow's plain executor, as asked: that is jit_compile=False."
    if hindrance:
        return f"{version} runs this step on TensorFlow's plain executor, not XLA: {hindrance}."
    return (
        f"{version} compiles this step with XLA, its default on a GPU where no layer opts out. An older Keras may "
        "not have: for that, or for jit_compile=False, use --runtime tensorflow."
    )


def _obstacles_to_cudnn(layer: keras.Layer) -> list[str]:
    if internals.is_keras_2(layer):
        return [] if tf_internals.opts_into_cudnn(layer) else ["its arguments"]
    return obstacles_to_cudnn(layer, tf_internals.cudnn_takes)


def _hindrance_to_xla(model: keras.Model, recurrent: dict[Any, Layer], moved: tuple[str, ...]) -> str | None:
    if internals.is_keras_2(model):
        return None if internals.jit_setting(model) and not moved else "Keras 2 uses XLA only with jit_compile=True"
    accepts = tf_internals.cudnn_takes
    if able := [record.name for layer, record in recurrent.items() if not obstacles_at_creation(layer, accepts)]:
        return f"{able[0]} opts out of XLA to leave cuDNN open to it, unless it is given use_cudnn=False"
    if unable := [layer for layer in internals.all_layers(model) if not layer.supports_jit and layer not in recurrent]:
        return f"{unable[0].name} ({type(unable[0]).__name__}) opts out of XLA"
    if internals.jit_setting(model) is False:
        return "the model is compiled with jit_compile=False"
    if tf_internals.is_deterministic():
        return "op determinism is enabled"
    if moved:
        return f"XLA compiles for one device, so {moved[0]} on the CPU needs jit_compile=False"
    return None


def _cudnn_reasons(recurrent: dict[Any, Layer], moved: tuple[str, ...]) -> list[str]:
    groups: dict[object, list[str]] = {}
    for record in {record.name: record for record in recurrent.values()}.values():
        obstacles = "its place on the CPU" if record.name in moved else record.config.get("without_cudnn")
        groups.setdefault(obstacles, []).append(record.name)
    return [
        f"cuDNN cannot run {', '.join(names)}, because of {obstacles}."
        if obstacles
        else f"cuDNN runs {', '.join(names)}, and takes a reserve space for the gradient, even in inference."
        for obstacles, names in groups.items()
    ]
