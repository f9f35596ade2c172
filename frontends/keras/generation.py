"""A KerasHub model's `generate`: one step that fills the cache over the whole length, and then loops."""

from dataclasses import replace
from math import prod
from typing import Any

import keras
from keras import tree

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import byte_size
from floodmark.frontends.frameworks.choice import keras_backend
from floodmark.frontends.keras import feed, internals
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.environment import tracer
from floodmark.frontends.tracing.generation import tokens_asked
from floodmark.frontends.tracing.specs import Spec, spec_of

_EAGER_TRIPS = 2  # the cache is allocated ahead, so each later one is like the second


def generation_inputs(built: Built, settings: Settings, batch: int) -> Any:
    """Padded to the full length. An encoder gets the prompt, and its decoder starts from one token."""
    model = built.model
    if not (hasattr(model, "generate_step") and hasattr(model, "sampler")):
        raise FloodmarkError(
            f"{model.name} does not generate with a key-value cache, as KerasHub's CausalLM and Seq2SeqLM do. "
            "Give one of those, or use --mode inference at the full length."
        )
    prompt, new_tokens = tokens_asked(settings, *built.tokens)
    declared = built.data[0] if built.tokens[0] and built.data else internals.symbolic_inputs(model)
    has_encoder = any(name.startswith("encoder") for name in declared)
    shapes = {
        name: (prompt if name.startswith("encoder") else (1 if has_encoder else prompt) + new_tokens,)
        for name in declared
        if name.endswith(("token_ids", "padding_mask", "vision_mask"))
    }
    named = {name: Spec(tuple(x.shape), "bool" if "mask" in name else x.dtype, name) for name, x in declared.items()}
    sized = settings.having(input_shapes={**settings.sizes.input_shapes, **shapes})
    return feed.input_specs(replace(built, data=(named,)), sized, batch)


def trace_generation(built: Built, inputs: Any, settings: Settings) -> Step:
    model, caches = built.model, list[Spec]()
    prompt, new_tokens = tokens_asked(settings, *built.tokens)
    trips = _EAGER_TRIPS if keras_backend().is_eager else max(new_tokens, _EAGER_TRIPS)
    sampler = vars(model)["sampler"] = type(model.sampler).from_config(model.sampler.get_config())
    loop = sampler.run_loop

    def run_loop(cond: Any, body: Any, loop_vars: Any, **options: object) -> Any:
        """To the full length, whatever the tokens are."""
        caches[:] = map(spec_of, tree.flatten(loop_vars[1]))
        options["maximum_iterations"] = trips
        if keras_backend().is_eager:  # which reads the position, to slice at it
            loop_vars = (*loop_vars[:2], keras.ops.convert_to_tensor(1, "int32"), *loop_vars[3:])
        return loop(lambda *_: keras.ops.convert_to_tensor(True), body, loop_vars=loop_vars, **options)

    sampler.run_loop = run_loop
    step = tracer().trace(built, "generate_step", [inputs], settings)
    length = inputs.get("decoder_token_ids", inputs.get("token_ids")).shape[1]
    for op in step.graph.walk():
        for tensor in op.outputs:
            if any(_is_part_of(tensor.shape, cache.shape, op.role == "decode") for cache in caches):
                tensor.category = "cache"
    step.tokens.prompt, step.tokens.new_tokens, step.tokens.positions_used = prompt, new_tokens, length
    step.tokens.cache_bytes_per_token = sum(byte_size(x.shape, x.dtype) // (x.shape[0] * length) for x in caches)
    step.assumptions.append("KerasHub allocates the cache for the full length at once, and prefills all of that.")
    return step


def positions_of(model: keras.Model) -> int:
    """The rows of its learned table of positions; 0 without one."""
    tables = (x for x in internals.all_layers(model) if type(x).__name__ == "PositionEmbedding")
    return min((int(table.sequence_length) for table in tables), default=0)


def _is_part_of(shape: Shape, cache: Shape, decodes: bool) -> bool:
    """The cache itself, or one layer's keys and values. While it decodes, nothing else has their shape."""
    if decodes and shape == (*cache[:1], *cache[-3:]):
        return True
    return shape == cache or (len(shape) > 4 and shape[-4:] == cache[-4:] and prod(shape) * cache[1] == prod(cache))
