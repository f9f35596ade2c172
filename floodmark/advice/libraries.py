"""Changes in the words of the library that runs the step. Each is an argument, at the line that takes it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from floodmark.advice.change import Change, chunk_lengths, half_type, with_edit
from floodmark.analysis import Analysis
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.settings import Settings
from floodmark.frontends.source import Place
from floodmark.frontends.tracing.arguments import ALLOCATOR, SetArguments

_RANK = 16
_CHECK_IT = "changes the model's results slightly: check them"
_ACCUMULATIONS = "gradient_accumulation_steps", "accumulate_grad_batches"
_CALLS = dict.fromkeys(("dtype", "quantization_config"), "from_pretrained") | {"prefill_chunk_size": "generate"}
_OWN_ARGUMENTS = {
    "SFTTrainer": "SFTConfig",
    "DPOTrainer": "DPOConfig",
    "Lightning": "Trainer",
    "Seq2SeqTrainer": "Seq2SeqTrainingArguments",
}


def changes(analysis: Analysis) -> Iterator[Change]:
    step, card = analysis.step, analysis.settings.card
    own, trains, half = step.library.arguments, step.mode == "training", half_type(card)
    weights = [x for x in step.graph.inputs if x.category == "weights"]
    is_wide = bool(weights) and max(weights, key=lambda x: x.nbytes).dtype == "float32"
    setting = partial(_setting, analysis)
    yield from _allocator(analysis)
    if trains:
        yield from _of_training(analysis, is_wide)
    elif "eval_accumulation_steps" in own and not own["eval_accumulation_steps"] and card:
        title, cost = "Send each batch's results to the host", "slower: they are copied after each batch"
        yield setting("results", title, cost, 1, eval_accumulation_steps=1)
    if own.get("precision") == "32-true":
        yield setting(
            "precision", f"Compute in {half}", _CHECK_IT, 2, precision="16-mixed" if half == "float16" else "bf16-mixed"
        )
    if "dtype" in own and "optim" not in own and not own["quantization_config"]:
        if is_wide:
            yield setting("precision", f"Load the weights in {half}", _CHECK_IT, 2, dtype=half)
        for kind in ("int8", "nf4") if card else ():
            code, apply = _quantizing(analysis, kind), partial(Settings.having, quantize=kind)
            yield Change(
                "quantize",
                f"Quantize the weights to {kind}",
                _CHECK_IT,
                2,
                code,
                apply,
                place=_place(analysis, "quantization_config"),
            )
    for tokens in chunk_lengths(step.tokens.prompt) if own.get("prefill_chunk_size", 1) is None else ():
        title, cost = f"Prefill in chunks of {tokens:,} tokens", "a little slower: several passes for the prompt"
        yield setting("prefill", title, cost, 1, prefill_chunk_size=tokens)


def _allocator(analysis: Analysis) -> Iterator[Change]:
    """Only where the tensors would fit, and the holes between them do not."""
    if analysis.fits_on(GPU) is False and "expandable" not in (own := analysis.step.cards.allocator_settings):
        demand, settings = analysis.execution.demands[GPU], ",".join(filter(None, (own, "expandable_segments:True")))
        if demand.high + demand.reserve <= (analysis.capacity(GPU) or 0):
            code = f'import os\n\nos.environ["{ALLOCATOR}"] = {settings!r}  # ahead of the first tensor on the card'
            edit = SetArguments(((ALLOCATOR, settings),))
            yield Change(
                "allocator", "Let the allocator grow its segments", "none to speak of", 0, code, with_edit(edit)
            )


def _of_training(analysis: Analysis, is_wide: bool) -> Iterator[Change]:
    own, half, setting = analysis.step.library.arguments, half_type(analysis.settings.card), partial(_setting, analysis)
    if "optim" not in own:
        return
    if not own["gradient_checkpointing"]:
        title, cost = "Recompute each layer in the backward pass", "slower: a second forward pass"
        yield setting("recompute", title, cost, 1, gradient_checkpointing=True)
    if is_wide and not (own["bf16"] or own["fp16"]):
        yield setting(
            "precision", f"Compute in {half}", _CHECK_IT, 2, **{"fp16" if half == "float16" else "bf16": True}
        )
    if own["optim"] == "adamw_torch":
        yield setting("optimizer", "Use the fused AdamW, which makes no copies", "none", 0, optim="adamw_torch_fused")
    if own["peft_config"]:
        if own.get("quantization_config") is False:
            code, apply = _quantizing(analysis, "nf4"), partial(Settings.having, quantize="nf4")
            yield Change(
                "quantize",
                "Quantize the frozen weights to nf4 (QLoRA)",
                _CHECK_IT,
                2,
                code,
                apply,
                place=_place(analysis, "quantization_config"),
            )
        return
    if "8bit" not in str(own["optim"]):
        cost = "needs bitsandbytes; its state is less precise"
        yield setting("optimizer", "Use AdamW with 8-bit state", cost, 2, optim="adamw_8bit")
    title, cost = f"Train LoRA adapters of rank {_RANK} on frozen weights", "trains differently: far fewer weights"
    adapters, place = _adapting(analysis), _place(analysis, "peft_config")
    yield Change("lora", title, cost, 2, adapters, partial(Settings.having, lora=_RANK), place=place)
    if own.get("quantization_config") is False:
        code, apply = (
            f"{_quantizing(analysis, 'nf4')}\n\n{adapters}",
            partial(Settings.having, lora=_RANK, quantize="nf4"),
        )
        yield Change("lora", f"{title}, quantized to nf4 (QLoRA)", cost, 2, code, apply, place=place)


def smaller_batch(analysis: Analysis, batch: int) -> Change:
    """`batch` is over all cards. Where the library adds up gradients, each update sees as many samples as before."""
    library, before = analysis.step.library, analysis.step.batch
    each = max(batch // analysis.gpus, 1)
    added = next((x for x in _ACCUMULATIONS if x in library.arguments and analysis.step.mode == "training"), None)
    each = max(x for x in range(1, each + 1) if before % x == 0) if added and each < before else each
    passes = -(-before // each)
    values = {added: int(str(library.arguments[added])) * passes} if added else {}
    code = _lines(analysis, {library.batch_argument: each} if library.batch_argument else {})
    code = "\n".join(filter(None, (code or f"batch_size={each},  # in the DataLoader", _lines(analysis, values))))
    title = f"Use batches of {each:,}{' on each card' * (analysis.gpus > 1)}" + f", and add up {passes:,}" * bool(added)

    def apply(settings: Settings) -> Settings:
        return with_edit(SetArguments(tuple(values.items())))(settings.having(batch=each * analysis.gpus))

    place = _place(analysis, library.batch_argument or added or "")
    return Change("batch", title, f"{passes:,} smaller runs for each one now", 1, code, apply, place=place)


def _setting(analysis: Analysis, kind: str, title: str, cost: str, burden: int, **values: object) -> Change:
    apply: Callable[[Settings], Settings] = with_edit(SetArguments(tuple(values.items())))
    return Change(
        kind, title, cost, burden, _lines(analysis, values), apply, place=_place(analysis, next(iter(values)))
    )


def _place(analysis: Analysis, argument: str) -> Place | None:
    place = analysis.step.library.places.get(argument)
    return place and Place(*place)


def _where(analysis: Analysis, argument: str, call: str) -> str:
    place = _place(analysis, argument)
    return f"# {call}{f', at line {place.line}' if place else ''}"


def _lines(analysis: Analysis, values: Mapping[str, object]) -> str:
    usual = _OWN_ARGUMENTS.get(analysis.step.library.runner, "TrainingArguments")
    texts = {name: f'"{x}"' if isinstance(x, str) else x for name, x in values.items()}
    return "\n".join(
        f"{name}={x},  {_where(analysis, name, f'in {_CALLS.get(name, usual)}')}" for name, x in texts.items()
    )


def _quantizing(analysis: Analysis, kind: str) -> str:
    four = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{half_type(analysis.settings.card)}"'
    config = f"transformers.BitsAndBytesConfig({'load_in_8bit=True' if kind == 'int8' else four})"
    return f"{_where(analysis, 'quantization_config', 'In from_pretrained')}:\nquantization_config={config},"


def _adapting(analysis: Analysis) -> str:
    library = analysis.step.library
    task = f', task_type="{library.arguments["task_type"]}"' if library.arguments["task_type"] else ""
    config = f'peft.LoraConfig(r={_RANK}, target_modules="all-linear"{task})'
    if library.runner in ("SFTTrainer", "DPOTrainer"):
        return f"{_where(analysis, 'peft_config', f'In {library.runner}')}:\npeft_config={config},"
    where = _where(analysis, "peft_config", f"Ahead of {library.runner}")
    return f"{where}:\nmodel = peft.get_peft_model(model, {config})"
