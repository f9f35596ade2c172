"""The program that stands for a model which is given by its name or folder. It is followed as any other is."""

import inspect
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch

from floodmark.frontends.backends.torch.libraries import hub
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.backends.torch.libraries.transformers.generation import describe
from floodmark.frontends.programs.dry_run import Ended

_USUAL = {"sequence_length": 512, "target_length": 128, "image_size": 224, "samples": 160_000, "frames": 1000}
_LABEL_TOKENS = "CausalLM LMHeadModel MaskedLM ConditionalGeneration TokenClassification ForCTC".split()
_OPTIMIZERS = {"adam": "adamw_torch_fused", "adamw": "adamw_torch_fused"}


@dataclass
class _Sizes:
    calls: Calls
    used: dict[str, int] = field(default_factory=dict)

    def __call__(self, name: str, own: object = None, most: int | None = None) -> int:
        usual = own if isinstance(own, int) else min(_USUAL[name], most or _USUAL[name])
        self.used[name] = self.calls.sizes.constant(name, usual)  # type: ignore[assignment]
        if name not in self.calls.sizes.asked:
            self.calls.follower.stages.assume(f"{name} is taken to be {usual:,}: see --dim {name}=N.")
        return self.used[name]


def run(calls: Calls, name: str, trust: bool) -> None:
    settings = calls.follower.settings
    model = _load(calls, name, trust)
    batch, sample = settings.sizes.batch or 1, _sample(model, _Sizes(calls))
    if settings.mode == "training":
        _train(calls, model, sample, batch)
        return
    inputs = {
        key: x.to(model.device).expand(batch, *x.shape).contiguous() for key, x in sample.items() if key != "labels"
    }
    half = _autocast_type(settings.changes.precision)
    with torch.no_grad(), torch.autocast(model.device.type, half, enabled=bool(half)):
        if settings.mode == "generation":
            _generate(model, inputs)
        else:
            with calls.follower.one_step(calls.library("Transformers", "", **describe(model)), batch):
                results = model(**inputs)
            calls.follower.finish_step()
            del results


def _autocast_type(precision: str | None) -> Any:
    return getattr(torch, precision.removeprefix("mixed_")) if precision and "mixed" in precision else None


def _load(calls: Calls, name: str, trust: bool) -> Any:
    transformers, changes = import_module("transformers"), calls.follower.settings.changes
    own = hub.fetching(name, lambda: transformers.PretrainedConfig.get_config_dict(name)[0])
    if own.get("model_type") not in transformers.CONFIG_MAPPING and "architecture" not in own:
        if not own.get("auto_map"):
            kind = f"the type {own['model_type']!r}" if "model_type" in own else "its config, which names no model_type"
            raise Ended(f"Transformers {transformers.__version__} does not know {kind}. Upgrade it, or give a script")
        if not trust:
            raise Ended(f"{name} brings code of its own. If you trust that, pass --trust")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    known = [*(config.architectures or ()), *(x for x in own.get("auto_map", ()) if x.startswith("AutoModelFor"))]
    usual = "AutoModelForCausalLM" if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else "AutoModel"
    kind = next(getattr(transformers, x) for x in (*known, usual) if hasattr(transformers, x))
    dtype = "float32" if _autocast_type(changes.precision) else changes.precision
    options = {"trust_remote_code": trust} if kind.__name__.startswith("Auto") else {}
    card = "cuda" if calls.follower.settings.card else None
    model = kind.from_pretrained(name, dtype=getattr(torch, dtype) if dtype else "auto", device_map=card, **options)
    calls.follower.stages.assume(f"The model is Transformers' {type(model).__name__}, in {str(model.dtype)[6:]}.")
    return model


def _sample(model: Any, size: _Sizes) -> dict[str, Any]:
    """One sample of each input that the model needs, and its labels if their shape is known."""
    config, follower = model.config, size.calls.follower
    settings, text, takes = follower.settings, config.get_text_config(), inspect.signature(model.forward).parameters
    positions = getattr(text, "max_position_embeddings", 0)
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    names = ["input_ids", "pixel_values"] if hasattr(model, "logit_scale") and "pixel_values" in takes else [main]
    shapes = {name or main: shape for name, shape in settings.sizes.input_shapes.items()}
    if unknown := [name for name in shapes if name not in takes]:
        raise Ended(f"the model has no input {unknown[0]}. Its main one is {main}")
    for name in (name for name in names if name not in shapes):
        if name == "input_ids" and settings.mode == "generation":
            shapes[name] = (settings.sizes.prompt or _lacking("--prompt N"),)
        else:
            shapes[name] = _shape(name, config, size, positions if positions > 0 else None)
    if "pixel_values" in takes and "pixel_values" not in shapes:
        follower.stages.assume("The model is given text alone. For pictures too, give a script.")
    sample = {
        x: torch.ones(shape, dtype=torch.int64 if "ids" in x or "mask" in x else model.dtype)
        for x, shape in shapes.items()
    }
    target = sample.get("input_ids")
    if settings.mode == "generation":
        return sample
    if "decoder_input_ids" in takes or type(model).__name__.endswith("ForCTC"):
        target = torch.ones(
            size("target_length", most=getattr(config, "max_target_positions", None)), dtype=torch.int64
        )
        sample |= {"decoder_input_ids": target} if "decoder_input_ids" in takes else {}
    if type(model).__name__.endswith(tuple(_LABEL_TOKENS)) and target is not None:
        return sample | {"labels": target}
    return sample | ({"labels": torch.tensor(0)} if type(model).__name__.endswith("Classification") else {})


def _lacking(flag: str) -> int:
    raise Ended(f"this needs a size. Add {flag}")


def _shape(name: str, config: Any, size: _Sizes, positions: int | None) -> tuple[int, ...]:
    if name == "input_ids":
        return (size("sequence_length", most=positions),)
    own = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    if name == "pixel_values":
        sides = getattr(own, "image_size", None)
        sides = tuple(sides) if isinstance(sides, list | tuple) else (size("image_size", sides),) * 2
        return (*[getattr(own, "num_frames", 0)] * hasattr(own, "num_frames"), getattr(own, "num_channels", 3), *sides)
    if name == "input_values":
        return (own.max_length, own.num_mel_bins) if hasattr(own, "num_mel_bins") else (size("samples"),)
    if name == "input_features" and hasattr(own, "num_mel_bins") and hasattr(own, "max_source_positions"):
        return own.num_mel_bins, 2 * own.max_source_positions
    return (_lacking(f"--input-shape {name}=A,B"),)


def _generate(model: Any, inputs: dict[str, Any]) -> None:
    """A speech model's own `generate` goes through a whole recording. This is one piece of it."""
    if not model.can_generate():
        raise Ended(f"a {type(model).__name__} does not generate. Use --mode inference")
    if "input_ids" in inputs:
        model.generate(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]))
    else:
        import_module("transformers").GenerationMixin.generate(model, **inputs)


def _train(calls: Calls, model: Any, sample: dict[str, Any], batch: int) -> None:
    transformers, changes = import_module("transformers"), calls.follower.settings.changes
    if getattr(model, "is_quantized", False) and not changes.lora:
        raise Ended("quantized weights cannot be trained. Add --lora 16, to train adapters on them")

    def with_a_loss(trainer: object, model: Any, inputs: dict[str, Any], **_: object) -> Any:
        calls.follower.stages.assume("The model's labels are not known, so its loss is the mean of its first output.")
        return next(x for x in model(**inputs).values() if torch.is_tensor(x) and x.requires_grad).mean()

    half, optimizer = _autocast_type(changes.precision), (changes.optimizer or "adamw").lower()
    if (optimizer := _OPTIMIZERS.get(optimizer, optimizer)) not in set(transformers.training_args.OptimizerNames):
        raise Ended(f"Trainer has no optimizer {optimizer!r}. Use one such as adamw, adamw_8bit, adafactor or sgd")
    arguments = transformers.TrainingArguments(
        "unused",
        per_device_train_batch_size=batch,
        max_steps=2,
        optim=optimizer,
        fp16=half == torch.float16,
        bf16=half == torch.bfloat16,
        use_cpu=not calls.follower.settings.card,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    kind = (
        transformers.Trainer
        if "labels" in sample
        else type("Own", (transformers.Trainer,), {"compute_loss": with_a_loss})
    )
    calls.follower.stages.assume(f"The step is that of Transformers' Trainer, with {optimizer} (see --optimizer).")
    kind(model, arguments, train_dataset=[sample] * 2 * batch).train()
