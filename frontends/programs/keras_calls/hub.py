"""Stands in for KerasHub's `generate`, which becomes two stages, and keeps presets from loading their weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from floodmark.frontends.keras import internals
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.keras_calls.saves import Saves, leave_folder
from floodmark.frontends.tracing.hubs import fetch_file
from floodmark.frontends.tracing.patching import Original, wrap

Record = Callable[[Any, Any, int, int], None]  # given the model, its inputs, the prompt and the new tokens


def watch_hub(hub: Any, saves: Saves, follower: Follower, record: Record) -> None:
    def generate(original: Original, model: keras.Model, /, *arguments: object, **options: object) -> object:
        follower.begin_dry_run()
        follower.finish_step()
        with follower.unrecorded():
            return original(model, *arguments, **options)

    def make_generate_function(_: object, model: keras.Model) -> Any:
        def echo(inputs: object, stop_token_ids: object = None) -> Any:
            """The prompts come back with nothing added."""
            arrays = tree.map_structure(keras.ops.convert_to_numpy, inputs)
            prefix = "decoder_" * ("decoder_token_ids" in arrays)
            mask = arrays[f"{prefix}padding_mask"].astype(bool)
            shortest = max(int(mask.sum(axis=-1).min()), 1)
            prompt = next((x.shape[1] for name, x in arrays.items() if name.startswith("encoder")), shortest)
            record(model, arrays, prompt, mask.shape[1] - (1 if prefix else shortest))
            return {f"{prefix}token_ids": arrays[f"{prefix}token_ids"], f"{prefix}padding_mask": mask}

        return echo

    wrap(internals.preset_files(), fetch_file)
    wrap((hub.models.CausalLM, "generate"), generate)
    wrap((hub.models.CausalLM, "make_generate_function"), make_generate_function)
    for kind in (hub.models.Backbone, hub.models.Task):
        kind.from_preset = _weightless(kind.from_preset.__func__, follower)
        wrap((kind, "save_to_preset"), lambda _, model, preset_dir, *more, **options: leave_folder(preset_dir))
    for hook in ((hub.models.Backbone, "load_lora_weights"), (hub.models.Task, "load_task_weights")):
        wrap(hook, saves.load_weights)
    wrap((hub.models.Backbone, "save_lora_weights"), saves.save)


def _weightless(from_preset: Any, follower: Follower) -> Any:
    def load(kind: Any, /, preset: Any, load_weights: bool = True, **options: object) -> Any:
        follower.begin_dry_run()
        return from_preset(kind, preset, load_weights=False, **options)

    return classmethod(load)
