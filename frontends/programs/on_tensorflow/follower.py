"""The Follower for TensorFlow: eager code, tf.function and tf.distribute, with its saves skipped."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras.on_tensorflow import gpu
from floodmark.frontends.keras.on_tensorflow import internals as tf_internals
from floodmark.frontends.patching import skip, wrap
from floodmark.frontends.programs.compiling import remember
from floodmark.frontends.programs.on_tensorflow.eager import Eager
from floodmark.frontends.programs.on_tensorflow.functions import Functions
from floodmark.frontends.programs.on_tensorflow.strategies import Strategies
from floodmark.frontends.programs.seal import Seal
from floodmark.frontends.programs.stages import Stages
from floodmark.frontends.user_code import is_users


class Steps(Eager):
    def __init__(self, seal: Seal, stages: Stages, settings: Settings) -> None:
        super().__init__(seal, stages, settings)
        self._strategies = Strategies(stages, settings.gpus)
        Functions(self)
        wrap(tf_internals.LOAD_CONVERTED_CODE, _load_from_memory)
        checkpoints = (
            (tf.train.Checkpoint, "save"),
            (tf.train.Checkpoint, "write"),
            (tf.train.CheckpointManager, "save"),
        )
        for hook in ((tf.saved_model, "save"), *checkpoints):
            wrap(hook, lambda *arguments, **options: seal.set())
        wrap((tf.summary, "create_file_writer"), lambda *arguments, **options: tf.summary.create_noop_writer())
        if settings.card:
            _show_gpus(settings.gpus or 1)

    def watch(self, keras: Any) -> None:
        super().watch(keras)
        self._strategies.watch(keras)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        card = self.settings.card
        with super().running(), gpu.jit_left_open(), gpu.as_on(card, cudnn=card is not None):
            yield

    def gpus_of(self, model: Any) -> int | None:
        return self._strategies.gpus_of(model)


def _show_gpus(count: int) -> None:
    """Programs check for their card before they start. The libraries still see none."""
    cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{number}", "GPU") for number in range(count)]

    def listed(original: Any, device_type: str | None = None) -> Any:
        asks = is_users(sys._getframe(2).f_code.co_filename) and device_type in (None, "GPU")
        return [*original(device_type), *cards * asks]

    for owner in (tf.config, tf.config.experimental):
        wrap((owner, "list_physical_devices"), listed)
        skip((owner, "set_visible_devices"))
    skip((tf.config, "set_logical_device_configuration"))
    for name in ("set_memory_growth", "set_virtual_device_configuration"):
        skip((tf.config.experimental, name))
    skip((tf.test, "gpu_device_name"), "/device:GPU:0")


def _load_from_memory(original: Any, source: str, delete_on_exit: bool) -> tuple[ModuleType, str]:
    """AutoGraph's own way needs a temporary file, which a sealed process cannot write."""
    name = f"__autograph_generated_file{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = filename = f"/{name}.py"
    remember(filename, source)
    exec(compile(source, filename, "exec"), vars(module))
    return module, filename
