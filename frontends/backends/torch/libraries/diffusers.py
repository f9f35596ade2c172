"""Diffusers. A pretrained model is built from its config, and a few steps of a pipeline stand for all."""

from functools import partial
from math import ceil
from typing import Any

import torch

from floodmark.frontends.backends.torch.libraries import hub
from floodmark.frontends.backends.torch.libraries.calls import Calls, by_name
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.tracing.patching import Original, when_imported, wrap

_STEPS = 5  # a scheduler keeps the results of up to four
_OF_FETCHING = "subfolder", "revision", "token", "cache_dir", "local_files_only"


def watch(calls: Calls) -> None:
    when_imported("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", partial(_from_pretrained, calls))
    when_imported("diffusers.models.modeling_utils", "ModelMixin.save_pretrained", _save)
    when_imported("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.register_modules", _new_pipeline)


def _from_pretrained(
    calls: Calls, original: Original, kind: Any, pretrained_model_name_or_path: Any, **options: Any
) -> Any:
    name, fetching = pretrained_model_name_or_path, {x: options[x] for x in _OF_FETCHING if x in options}
    config = hub.fetching(name, partial(kind.load_config, name, **fetching))
    if options.get("quantization_config") or "quantization_config" in config:
        raise Ended("a quantized model of Diffusers is not modelled. Load it unquantized, for an upper bound")
    calls.follower.begin_dry_run()
    model = kind.from_config(config, **{x: options[x] for x in options.keys() & config.keys()})
    dtype, device = options.get("dtype") or options.get("torch_dtype"), options.get("device_map")
    model = torch.nn.Module.to(model, dtype=dtype) if isinstance(dtype, torch.dtype) else model
    return (model.cuda() if device not in (None, "cpu") else model).eval()


def _new_pipeline(original: Original, pipeline: Any, **modules: object) -> None:
    if callable(pipeline) and "is_watched" not in vars(kind := type(pipeline)):
        wrap((kind, "__call__"), _denoise)
        kind.is_watched = True
    original(pipeline, **modules)


def _denoise(original: Original, /, *arguments: object, **options: object) -> object:
    call = by_name(original, *arguments, **options)
    call.apply_defaults()
    if type(steps := call.arguments.get("num_inference_steps")) is int:
        share = call.arguments.get("strength")  # of the steps that run
        call.arguments["num_inference_steps"] = min(
            steps, ceil(_STEPS / (share if isinstance(share, float) and share else 1))
        )
    return original(*call.args, **call.kwargs)


def _save(original: Original, model: Any, save_directory: Any, *others: object, **options: object) -> None:
    model.save_config(save_directory)
