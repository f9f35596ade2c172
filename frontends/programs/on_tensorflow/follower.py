"""The Follower for TensorFlow: eager code, tf.function and tf.distribute, with its saves skipped."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras.on_tensorflow import gpu
from floodmark.frontends.patching import skip, wrap
from floodmark.frontends.programs.dry_run import DryRun
from floodmark.frontends.programs.on_tensorflow.eager import Eager
from floodmark.frontends.programs.on_tensorflow.functions import Functions
from floodmark.frontends.programs.on_tensorflow.strategies import Strategies
from floodmark.frontends.programs.saves import leave_folder
from floodmark.frontends.programs.stages import Stages
from floodmark.frontends.user_code import is_users


class Steps(Eager):
    def __init__(self, dry_run: DryRun, stages: Stages, settings: Settings) -> None:
        super().__init__(dry_run, stages, settings)
        self._strategies = Strategies(stages, settings.gpus)
        Functions(self)
        for hook in (
            (tf.train.Checkpoint, "save"),
            (tf.train.Checkpoint, "write"),
            (tf.train.CheckpointManager, "save"),
        ):
            wrap(hook, lambda *arguments, **options: dry_run.begin())
        wrap((tf.saved_model, "save"), lambda _, obj, export_dir, *more, **options: leave_folder(export_dir))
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
