"""`from_pretrained` runs as it is written, on a checkpoint that has the model's shapes and no values."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from floodmark.analyzer.units import format_bytes
from floodmark.frontends.backends.torch import faking
from floodmark.frontends.backends.torch.libraries import hub
from floodmark.frontends.backends.torch.libraries.calls import Calls, by_name
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.tracing.patching import Original, do_nothing, when_imported
from floodmark.frontends.tracing.user_code import is_called_by_user

_MODELS, _ABSENT = "transformers.modeling_utils", "absent.bin"
_ALL_THE_RAM = 2**50


def watch(calls: Calls) -> None:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # threads would take the card's blocks in no fixed order
    when_imported(_MODELS, "PreTrainedModel.from_pretrained", partial(_from_pretrained, calls))
    when_imported("transformers.models.auto.auto_factory", "_BaseAutoModelClass.from_pretrained", _fetching)
    when_imported("transformers.models.auto.configuration_auto", "AutoConfig.from_pretrained", _config)
    when_imported(_MODELS, "_get_resolved_checkpoint_files", _files)
    when_imported(_MODELS, "load_state_dict", partial(_types, calls))
    when_imported(_MODELS, "_get_device_map", partial(_device_map, calls))
    when_imported(_MODELS, "PreTrainedModel._load_pretrained_model", _load)
    when_imported(_MODELS, "PreTrainedModel.save_pretrained", _save)
    when_imported("transformers.quantizers.base", "HfQuantizer.__init__", _quantizer)
    when_imported("transformers.utils.hub", "PushToHubMixin.push_to_hub", do_nothing)
    # It would take its paths for compiled code, which build masks that a real run leaves out.
    when_imported("transformers.utils.import_utils", "is_fake_tensor", lambda original, x: False)


def _fetching(original: Original, /, *arguments: object, **options: object) -> Any:
    name = [*arguments, options.get("pretrained_model_name_or_path")][1]
    return hub.fetching(name, partial(original, *arguments, **options))


def _config(original: Original, /, *arguments: object, **options: object) -> Any:
    """A tokenizer asks too, and a program can go on without one."""
    return (partial(_fetching, original) if is_called_by_user() else original)(*arguments, **options)


def _from_pretrained(calls: Calls, original: Original, /, *arguments: object, **options: Any) -> Any:
    follower = calls.follower
    follower.begin_dry_run()
    calls.note_places("dtype", "quantization_config")
    if dtype := calls.edited().get("dtype"):
        options = {name: x for name, x in options.items() if name != "torch_dtype"} | {"dtype": getattr(torch, dtype)}
    if kind := follower.asked("quantize"):
        options["quantization_config"] = _quantization(kind, follower.settings.card)
    with follower.unrecorded():
        loaded = _fetching(original, *arguments, **options)
    (loaded[0] if isinstance(loaded, tuple) else loaded).is_from_pretrained = True
    return loaded


def _quantization(kind: str, card: Any) -> object:
    if kind == "float8":
        raise Ended("bitsandbytes has no float8 weights. Use --quantize int8, int4 or nf4")
    config = import_module("transformers").BitsAndBytesConfig
    half = torch.float16 if card and card.compute_capability < (8, 0) else torch.bfloat16
    four = {"bnb_4bit_quant_type": "nf4" if kind == "nf4" else "fp4", "bnb_4bit_compute_dtype": half}
    return config(load_in_8bit=True) if kind == "int8" else config(load_in_4bit=True, **four)


def _files(original: Original, /, *arguments: object, **options: object) -> object:
    """Of those in a folder only the types are read, and only if the config names none."""
    given = by_name(original, *arguments, **options).arguments
    if (name := given["pretrained_model_name_or_path"]) is None:
        return original(*arguments, **options)
    if given.get("gguf_file"):
        raise Ended("a GGUF file holds its own config, and is not read. Name the model that it was made from")
    return [str(next(Path(name).glob("*.safetensors"), _ABSENT))], None


def _types(calls: Calls, original: Original, file: str, /, *others: object, **options: object) -> object:
    if file != _ABSENT:
        return original(file, *others, **options)
    calls.follower.stages.assume("The model's config names no type, so its weights are taken to be float32.")
    return {"": torch.empty(0, dtype=torch.float32)}


def _quantizer(original: Original, quantizer: Any, config: Any, /, **options: object) -> None:
    """bitsandbytes makes of plain weights what a checkpoint that it has quantized holds."""
    original(quantizer, config, **options | ({"pre_quantized": False} if config.quant_method == "bitsandbytes" else {}))


def _load(original: Original, /, *arguments: object, **options: object) -> object:
    call = by_name(original, *arguments, **options)
    if call.arguments["state_dict"] is None:
        call.arguments.update(state_dict=dict(_checkpoint(call.arguments["model"])), checkpoint_files=None)
        if config := call.arguments.get("load_config"):  # the names are the model's own already
            call.arguments["load_config"] = replace(config, weight_mapping=[])
    return original(*call.args, **call.kwargs)


def _checkpoint(model: Any) -> Iterator[tuple[str, Any]]:
    seen, tied = set(), getattr(model, "all_tied_weights_keys", ())
    for name, x in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(x) and name not in tied and id(x) not in seen:
            seen.add(id(x))
            # A quantized layer is a Linear, whichever kind it has replaced.
            kind = getattr(model.get_submodule(name.rpartition(".")[0]), "source_cls", type(None))
            dtype = model.config.dtype if type(x).__name__ in ("Params4bit", "Int8Params") else x.dtype
            yield name, faking.fake(x.shape[::-1] if kind.__name__ == "Conv1D" else x.shape, dtype)


def _device_map(calls: Calls, original: Original, /, *arguments: object, **options: object) -> object:
    call, stages = by_name(original, *arguments, **options), calls.follower.stages
    given, limits = call.arguments, call.arguments["max_memory"]
    if (is_automatic := isinstance(given["device_map"], str)) and torch.cuda.is_available():
        cards = range(torch.cuda.device_count())
        given["max_memory"] = limits or {x: torch.cuda.mem_get_info(x)[0] for x in cards} | {"cpu": _ALL_THE_RAM}
        if quantizer := given["hf_quantizer"]:  # which would refuse a map that spills
            given["hf_quantizer"] = copy.copy(quantizer)
            given["hf_quantizer"].validate_environment = do_nothing
    devices = original(*call.args, **call.kwargs)
    spilled = [name for name, device in devices.items() if str(device) in ("cpu", "disk")]
    if (
        len({torch.device("cuda", x) if type(x) is int else x for name, x in devices.items() if name not in spilled})
        > 1
    ):
        raise Ended("its device_map spreads one model over several cards, which is not modelled. Leave out --gpus")
    if not (spilled and torch.cuda.is_available()) or not (is_automatic or len(spilled) < len(devices)):
        return devices
    inside = (
        x
        for name, x in given["model"].named_parameters()
        if f"{name}.".startswith(tuple(f"{y}." * bool(y) for y in spilled))
    )
    size = format_bytes(sum(x.numel() * x.element_size() for x in inside))
    said = f"The device_map at {current_place()} spills {size} of weights to the host, which is many times slower."
    if is_automatic:
        stages.gap("offload", f"{said} Quantize the model, or use a larger card.")
    if is_automatic and not limits:
        stages.warn(f"{said} These figures are for the whole model on the card.")
        return {"": 0}
    stages.warn(f"{said} The RAM that they take is not counted.")
    stages.gap("offload", f"{said} Their RAM is not counted: leave out --host-memory.", device="cpu")
    return {name: "cpu" if device == "disk" else device for name, device in devices.items()}


def _save(original: Original, model: Any, save_directory: Any, *others: object, **options: object) -> None:
    """The config is all that `from_pretrained` needs."""
    model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
    model.config.save_pretrained(save_directory)
