"""Diffusers. A pretrained model is built from its config."""

from functools import partial
from typing import Any

import torch

from floodmark.frontends.backends.torch.libraries import hub
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.tracing.patching import Original, when_imported

_OF_FETCHING = "subfolder", "revision", "token", "cache_dir", "local_files_only"


def watch(calls: Calls) -> None:
    when_imported("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", partial(_from_pretrained, calls))
    when_imported("diffusers.models.modeling_utils", "ModelMixin.save_pretrained", _save)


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


def _save(original: Original, model: Any, save_directory: Any, *others: object, **options: object) -> None:
    model.save_config(save_directory)
