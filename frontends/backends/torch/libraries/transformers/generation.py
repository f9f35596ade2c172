"""`generate` is one step: its prefill, and its first and last tokens. The cache's own code takes it between them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch

from floodmark.analyzer.graph.step import Tokens
from floodmark.frontends.backends.torch import faking, internals
from floodmark.frontends.backends.torch.card.temporaries import NONE
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.programs.internals import locals_of, set_locals
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.tracing.patching import Original, when_imported
from floodmark.frontends.tracing.user_code import caller

_GENERATION, _LOOPS = "transformers.generation.utils", ("_sample", "_beam_search")
_FIRST, _LAST = 2, 2  # the tokens that are really made
_OF_A_PROMPT = "inputs", "input_ids", "attention_mask", "token_type_ids"


@dataclass
class _Generation:
    undo: contextlib.ExitStack
    is_a_stage: bool  # and no part of a model's forward pass
    tokens: Tokens | None = None
    start: int = 0  # the length at which it began
    writes: list[tuple[Any, ...]] = field(default_factory=list)  # the last token's, to the cache
    lengths: dict[str, int] = field(default_factory=dict)  # of what the loop holds, a token ago
    skipped: int = 0  # tokens
    marks: list[int] = field(default_factory=list)  # of the ledger, at each token since then


class _Running(threading.local):
    generation: _Generation | None = None


_RUNNING = _Running()


def watch(calls: Calls) -> None:
    when_imported(_GENERATION, "GenerationMixin.generate", partial(_generate, calls))
    when_imported(_GENERATION, "GenerationMixin._has_unfinished_sequences", partial(_goes_on, calls))
    when_imported(_GENERATION, "DeferredStopCheck.is_supported", lambda *_, **__: False)
    when_imported("transformers.cache_utils", "Cache.update", partial(_update, calls))


def _generate(calls: Calls, original: Original, model: Any, inputs: Any = None, *others: object, **options: Any) -> Any:
    follower, outer = calls.follower, _RUNNING.generation
    if not follower.sees_calls:
        return original(model, inputs, *others, **options)
    follower.begin_dry_run()
    is_a_stage, options = not (outer or follower.inside.depth), {"inputs": inputs} | options
    with contextlib.ExitStack() as undo:
        if is_a_stage:
            follower.finish_step()
            options = _as_asked(calls, model, options)
            given = next((x for x in options.values() if torch.is_tensor(x)), torch.empty(1))
            calls.note_places("prefill_chunk_size")
            chunk = options.get("prefill_chunk_size")
            library = calls.library("generate", "", prefill_chunk_size=chunk, **describe(model))
            undo.enter_context(follower.one_step(library, len(given)))
            undo.callback(follower.finish_step)
        _RUNNING.generation = _Generation(undo, is_a_stage)
        undo.callback(setattr, _RUNNING, "generation", outer)
        return original(model, options.pop("inputs"), *others, **options)


def describe(model: Any) -> dict[str, object]:
    """How it was loaded, as far as advice can change that."""
    if not getattr(model, "is_from_pretrained", False):
        return {}
    dtype, is_quantized = str(model.dtype).removeprefix("torch."), bool(getattr(model, "is_quantized", False))
    return {"dtype": dtype, "quantization_config": is_quantized}


def _as_asked(calls: Calls, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    prompt, new_tokens = calls.follower.asked("prompt"), calls.follower.asked("new_tokens")
    for name in _OF_A_PROMPT if prompt else ():
        if isinstance(x := options.get(name), torch.Tensor) and not x.is_floating_point():
            options[name] = _with_length(x, prompt)
    if new_tokens:
        options |= {"max_new_tokens": new_tokens, "min_new_tokens": None}
    return options | {name: x for name, x in calls.edited().items() if name == "prefill_chunk_size"}


def _with_length(x: Any, length: int) -> Any:
    more = x[..., -1:].expand(*x.shape[:-1], max(length - x.shape[-1], 0))
    return torch.cat([x[..., -length:], more], -1)


def _update(
    calls: Calls, original: Original, cache: Any, keys: Any, values: Any, at: int, *others: Any, **named: Any
) -> Any:
    results = original(cache, keys, values, at, *others, **named)
    if generation := _RUNNING.generation:
        like = [(x.shape, x.dtype, faking.device_of(x)) for x in (keys, values)]
        generation.writes.append((cache, *like, at))
        _mark(calls, _tensors_of(cache.layers[at]))
    return results


def _mark(calls: Calls, tensors: Iterator[Any]) -> None:
    for storage in filter(None, map(calls.follower.recorder.storage_of, tensors)):
        storage.first.category = storage.tensor.category = "cache"


def _tensors_of(owner: object) -> Iterator[Any]:
    """Of a cache, or of one of its layers."""
    for x in internals.leaves(list(getattr(owner, "__dict__", {}).values())):
        if torch.is_tensor(x):
            yield x
        elif "Cache" in type(x).__name__ or type(x).__name__.endswith("Layer"):
            yield from _tensors_of(x)


def _goes_on(calls: Calls, original: Original, model: Any, /, *arguments: object, **options: object) -> bool:
    """To the last token that is allowed, whatever the tokens are."""
    frame, generation = caller(), _RUNNING.generation
    if generation is None or frame.f_code.co_name not in _LOOPS:
        if generation:
            problem = f"The generation at {current_place()} ends on values that only a real run knows."
            calls.follower.stages.gap("size", f"{problem} Use greedy search, sampling or beams.")
        return bool(original(model, *arguments, **options))
    own = locals_of(frame)
    length, most = own.get("cur_len") if "beam" in frame.f_code.co_name else None, own["generation_config"].max_length
    length = length or own["input_ids"].shape[1]
    if generation.tokens is None:
        generation.tokens, generation.start = _tokens(model, own["model_kwargs"], length, most), length
    done, before, generation.lengths = length - generation.start, generation.lengths, _lengths(own)
    growing = [name for name, size in generation.lengths.items() if size == before.get(name, size) + 1]
    if done == 1 and generation.is_a_stage:
        generation.undo.enter_context(calls.follower.recorder(role="decode"))
    if done and generation.is_a_stage and (step := calls.follower.current_step()):
        step.tokens = generation.tokens
        _mark(calls, (x for name, cache in own["model_kwargs"].items() if _is_cache(name) for x in _tensors_of(cache)))
    if done <= _FIRST and generation.writes:
        sizes = (x[0][1] * x[0][3] * x[1].itemsize for _, *both, _ in generation.writes for x in both if len(x[0]) == 4)
        generation.tokens.cache_bytes_per_token = sum(sizes) if done == _FIRST or most - length <= 1 else 0
    if len(generation.marks) == 1:
        _pile(calls, frame, {x: own[x] for x in growing if isinstance(own.get(x), tuple)}, generation)
    if done == _FIRST and most - length > _LAST:
        generation.skipped = most - length - _LAST
        _skip(calls, frame, own, growing, generation)
    if generation.skipped and length == most:
        calls.follower.recorder.ledger.regrow(generation.marks[0], generation.marks[1], generation.skipped)
    generation.marks += [calls.follower.mark_round()] * bool(generation.skipped)
    if done:
        generation.writes.clear()
    return bool(length < most)


def _is_cache(name: str) -> bool:
    return name in ("cache", "past_key_values", "cache_params")


def _tokens(model: Any, given: Mapping[str, Any], length: int, most: int) -> Tokens:
    text = model.config.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None) or 0
    read = given["encoder_outputs"][0] if "encoder_outputs" in given else given.get("inputs_embeds")
    prompt = length if read is None else read.shape[1]
    return Tokens(prompt, most - length, 0, max(positions, 0), most + (0 if length else prompt))


def _lengths(own: Mapping[str, Any]) -> dict[str, int]:
    held = {name: x for name, x in own.items() if name == "input_ids" or isinstance(x, tuple)} | own["model_kwargs"]
    tensors = {name: x.shape[-1] for name, x in held.items() if torch.is_tensor(x) and x.ndim}
    return tensors | {name: len(x) for name, x in held.items() if type(x) is tuple}


def _skip(calls: Calls, frame: FrameType, own: dict[str, Any], growing: list[str], generation: _Generation) -> None:
    watch, count, given = calls.follower.recorder, generation.skipped, own["model_kwargs"]
    caches = {id(cache): cache for cache, *_ in generation.writes}.values()
    old = [x for cache in caches for x in _tensors_of(cache)]  # they are freed while that is recorded
    with calls.follower.unrecorded(), watch.own_ledger():
        for cache, *both, at in list(generation.writes):
            for tokens in filter(None, (count - 1, 1)):  # a window keeps all that it was last given
                cache.update(*(faking.fake((*x[:-2], tokens, x[-1]), *kind) for x, *kind in both), at)
    kept = set(map(watch.key_of, old))
    for x in (x for cache in caches for x in _tensors_of(cache) if watch.key_of(x) not in kept):
        old.clear()
        watch.note_kernel("skipped_tokens", [], [x], NONE, {})
        _mark(calls, iter([x]))
    given |= {name: _with_length(given[name], given[name].shape[-1] + count) for name in growing if name in given}
    changed = {"cur_len": own["cur_len"] + count} if "cur_len" in own else {}
    if "input_ids" in growing:
        changed["input_ids"] = _with_length(own["input_ids"], own["input_ids"].shape[-1] + count)
    set_locals(frame, changed)


def _pile(calls: Calls, frame: FrameType, kept: dict[str, tuple[Any, ...]], generation: _Generation) -> None:
    """The scores that were asked for. Those of a late token stand for those of the skipped ones."""
    count = generation.skipped
    tensors = filter(torch.is_tensor, internals.leaves([entries[-1] for entries in kept.values()]))
    for storage in set(filter(None, map(calls.follower.recorder.storage_of, tensors))):
        storage.first.count += count
    set_locals(frame, {name: entries + entries[-1:] * count for name, entries in kept.items()})
