"""The changes that suit a KerasHub model: narrower weights, adapters, and a prefill in chunks."""

from collections.abc import Iterator
from functools import partial

from floodmark.advice import keras_code as code
from floodmark.advice.change import Change, chunk_lengths, half_type, with_edit
from floodmark.analysis import Analysis
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.settings import Quantization, Settings
from floodmark.frontends.tracing.generation import PrefillInChunks

_RANK = 4
_QUANTIZATIONS: tuple[Quantization, ...] = "int8", "int4"
_CHECK_IT = "changes the model's results slightly: check them"


def is_task(step: Step) -> bool:
    return any(layer.type.endswith("Backbone") for layer in step.layers[1:])


def changes(analysis: Analysis) -> Iterator[Change]:
    step = analysis.step
    weights = [x for x in step.graph.inputs if x.category == "weights"]
    trains, has_adapters = step.mode == "training", any("lora" in x.name for x in weights)
    arguments = step.trainer.compile_arguments if trains else None
    if max(weights, key=lambda x: x.nbytes).dtype == "float32":
        policy = half_type(analysis.settings.card)
        if not trains or policy == "bfloat16":  # updates of float16 weights vanish
            title = f"Keep the weights{' and the cache' * (step.mode == 'generation')} in {policy}"
            text = code.HALF_WEIGHTS.format(policy=policy)
            yield Change("precision", title, _CHECK_IT, 2, text, partial(Settings.having, precision=policy))
    if trains and not has_adapters:
        title, cost = f"Train LoRA adapters of rank {_RANK} on frozen weights", "trains differently: far fewer weights"
        yield Change(
            "lora", title, cost, 2, code.adapting(_RANK, None, arguments), partial(Settings.having, lora=_RANK)
        )
    if not any(x.dtype == "int8" for x in weights):
        rank = _RANK if trains and not has_adapters else None  # integer weights cannot be trained
        for mode in _QUANTIZATIONS:
            title = f"Quantize the weights to {mode}" + ", and train LoRA adapters on them" * bool(rank)
            apply = partial(Settings.having, quantize=mode, lora=rank or analysis.settings.changes.lora)
            yield Change("quantize", title, _CHECK_IT, 2, code.adapting(rank, mode, arguments), apply)
    for tokens in chunk_lengths(step.tokens.positions_used) if step.mode == "generation" else ():
        edit, cost = PrefillInChunks(tokens), "a little slower: several passes for the prompt"
        yield Change(
            "prefill", f"Prefill in chunks of {tokens:,} tokens", cost, 1, code.code_for(edit), with_edit(edit)
        )
