"""A generation as session runs: any encoder, the prefill, and the first and last decoding steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import UNTYPED, Graph, Op, Tensor
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.onnx.deployment import Deployment
from floodmark.frontends.onnx.file import OnnxFile, Run
from floodmark.frontends.onnx.runs import Runs
from floodmark.frontends.onnx.sizes import batch_names, symbols_of
from floodmark.frontends.tracing.generation import PrefillInChunks, tokens_asked

BUFFER_LENGTH = "max_length"  # as onnxruntime-genai calls it


class Generation:
    def __init__(self, runs: Runs, deployment: Deployment, buffer_length: int | None) -> None:
        self.runs, self.deployment = runs, deployment
        self.decoder = decoder = _decoder(runs)
        self.prompt, self.new_tokens = tokens_asked(runs.settings)
        self.assumptions, self.warnings = list[str](), list[str]()
        lengths, presents = decoder.lengths, {cache.present for cache in decoder.caches}
        for name in (*lengths.past, *lengths.new, *lengths.total):
            if name in runs.settings.sizes.dims:
                raise FloodmarkError(f"In a generation, {name} follows from --prompt and --new-tokens. Leave it out.")
        others = [file for file in runs.files if file is not decoder]
        self.first = next((file for file in others if presents <= {*file.model.net.outputs}), None)
        ahead = [file for file in others if file is not self.first]
        self.read = {
            name: self.prompt for name in _read_by_an_encoder(ahead, decoder) if name not in runs.settings.sizes.dims
        }
        self.start = 1 if self.read else self.prompt  # the decoder's own tokens before it decodes
        self.shares = deployment.shares_buffer and all(cache.may_share for cache in decoder.caches)
        self.buffer = self._buffer_length(buffer_length)
        for file in ahead:
            runs.run_ahead(file, self.read | dict.fromkeys(lengths.new, self.start))
        self._decode(self._prefill())

    def _buffer_length(self, asked: int | None) -> int | None:
        """None for a cache that grows."""
        cache, needed = self.decoder.caches[0], self.start + self.new_tokens
        stored = self.decoder.axes[cache.past][cache.axis]
        if isinstance(stored, int):
            return stored
        if asked is not None and asked < needed:
            raise FloodmarkError(f"{BUFFER_LENGTH}={asked} is less than the {needed:,} tokens. Leave it out.")
        return (asked or needed) if self.shares or not cache.grows else None

    def _sized(self, file: OnnxFile, past: int, new: int) -> Run:
        lengths, grows = self.decoder.lengths, self.decoder.caches[0].grows
        stored = past if self.buffer is None else self.buffer
        total = past + new if self.shares else stored + new * grows
        dims = self.read | dict.fromkeys(lengths.past, stored) | dict.fromkeys(lengths.new, new)
        dims |= dict.fromkeys(lengths.total, total) | ({file.switch: int(past > 0)} if file.switch else {})
        if file is not self.decoder:
            dims |= dict.fromkeys(_token_lengths(file) - symbols_of(self.decoder.axes), new)
        run = self.runs.sized(file, dims)
        run.positions_used = past + new
        presents = {cache.present for cache in self.decoder.caches}
        for slot, name in enumerate(file.model.net.outputs):
            if name in presents:
                _mark_as_cache(run.graph, slot)
        for op in run.graph.walk() if self.shares else ():
            if op.type == self.decoder.caches[0].writer.op:
                op.plan.views = {1: 3, 2: 4}
        return run

    def _prefill(self) -> list[Tensor]:
        """Of a prefill in several runs, the last stands for all."""
        edits = (edit.tokens for edit in self.runs.settings.changes.edits if isinstance(edit, PrefillInChunks))
        at_once = next(edits, None) or (None if self.first else self.decoder.lengths.tokens or self.deployment.chunk)
        new = min(at_once or self.start, self.start)
        if self.first and new < self.start:
            raise FloodmarkError(f"{self.first.name} takes no past, so it cannot prefill in chunks.")
        if new < self.start and self.decoder.lengths.tokens:
            self.assumptions.append(f"The model takes {new:,} at a time, so the prompt goes through it in turns.")
        run = self._sized(self.first or self.decoder, self.start - new, new)
        given = {} if self.first else self._pasts(run, [], "prefill/cache")
        if run.file.switch and new == self.start:  # that branch reads none of the pasts
            unread = (x for x in run.graph.inputs if x.name in run.sizes.inputs and len(x.shape) == 4)
            given = {x.name: self._made(Tensor(f"no {x.name}", (0,), x.dtype)) for x in unread} | given
        outputs = self._add(run, "prefill", given)
        self.runs.graph.ops[-2].attrs["steps"] = self.start / new  # that it stands for
        presents = [outputs.pop(cache.present) for cache in self.decoder.caches]
        for slot, name in enumerate(run.file.model.net.outputs):
            if name in outputs and len(outputs[name].shape) == len(presents[0].shape) > 3:  # for cross-attention
                _mark_as_cache(run.graph, slot)
                self.runs.handed_on.append(outputs[name])
        return presents

    def _decode(self, presents: list[Tensor]) -> None:
        for step in sorted({0, self.new_tokens - 1}):
            run = self._sized(self.decoder, self.start + step, 1)
            if self.deployment.beams > 1 and not self.shares:  # each takes a copy of the cache that it goes on from
                given = self._pasts(run, presents, f"decode {step + 1:,}/beams")
            elif step > 1 and not self.shares:
                given = self._pasts(run, presents, "decode/earlier steps")
            else:
                given = {cache.past: x for cache, x in zip(self.decoder.caches, presents, strict=True)}
            outputs = self._add(run, f"decode {step + 1:,}", given)
            self.runs.graph.ops[-2].attrs["steps"] = max(step, 1)  # that it stands for
            presents = [outputs[cache.present] for cache in self.decoder.caches]
        self.runs.graph.outputs += presents
        tokens = [x.shape[cache.axis] * run.sizes.batch for cache, x in zip(self.decoder.caches, presents, strict=True)]
        self.bytes_per_token = sum(x.nbytes // max(count, 1) for x, count in zip(presents, tokens, strict=True))
        if self.shares and (default := self.deployment.default_length) > (self.buffer or 0):
            whole = format_bytes(default * run.sizes.batch * self.bytes_per_token)
            self.warnings.append(
                f"The cache is allocated ahead for max_length={self.buffer}, so set that search option. At the "
                f"{default:,} of genai_config.json it takes {whole}: see --dim max_length={default}."
            )

    def _pasts(self, run: Run, earlier: list[Tensor], label: str) -> dict[str, Tensor]:
        inner = dict(zip(run.sizes.inputs, run.graph.inputs, strict=False))
        pasts = {
            cache.past: replace(
                inner[cache.past], name=f"{label}/{cache.past}", category="cache", layer=cache.writer.layer
            )
            for cache in self.decoder.caches
        }
        if self.shares:
            self.runs.graph.inputs += pasts.values()
        else:
            attrs, role = {"session": self.decoder.name}, "decode" if earlier else None
            attrs |= {"allocator": "malloc"} if self.deployment.is_genai else {}
            self.runs.append(Op(label, UNTYPED, earlier, list(pasts.values()), attrs=attrs, role=role))  # type: ignore[arg-type]
        return pasts

    def _made(self, tensor: Tensor) -> Tensor:
        self.runs.graph.inputs.append(tensor)
        return tensor

    def _add(self, run: Run, label: str, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.runs.add(run, label, given, None if label == "prefill" else "decode")
        scores = [x for x in outputs.values() if x.category != "cache"][:1]
        # onnxruntime-genai allocates all half-width logits again in float32 (logits.cpp). It never writes them, so
        # they take a card's memory, and no RAM.
        is_widened = self.deployment.is_genai and self.runs.settings.card
        half = (x for x in scores if is_widened and x.dtype in ("float16", "bfloat16"))
        wide = [Tensor(f"{x.name} in float32", x.shape, "float32") for x in half]
        attrs, role = {"has_cuda_kernel": self.deployment.is_genai}, self.runs.graph.ops[-1].role
        self.runs.append(Op(f"{label}/sample", "Sample", scores, wide, attrs=attrs, role=role))
        return outputs


def _decoder(runs: Runs) -> OnnxFile:
    decoders = [file for file in runs.files if file.caches]
    if len(decoders) > 1:
        raise FloodmarkError(f"Both {decoders[0].name} and {decoders[1].name} decode. Give one of them, or its folder.")
    if not decoders:
        raise FloodmarkError(
            "The model has no key-value cache: none of its inputs comes back longer as an output. Export it with "
            "one, as Optimum's task text-generation-with-past does; or use --mode inference at the full length."
        )
    if not (decoders[0].lengths.new or decoders[0].lengths.tokens):
        raise FloodmarkError(
            f"No sizes were found at which the cache of {decoders[0].name} grows by its new tokens. "
            "Use --mode inference, with a --dim for each length."
        )
    return decoders[0]


def _token_lengths(file: OnnxFile) -> set[str]:
    """The open dimensions of its integer inputs, but for the batch."""
    tokens = {name: axes for name, axes in file.axes.items() if "int" in file.model.declared[name].dtype}
    return symbols_of(tokens) - set(batch_names(file.axes))


def _read_by_an_encoder(ahead: list[OnnxFile], decoder: OnnxFile) -> set[str]:
    own = (*decoder.lengths.new, *decoder.lengths.total)
    return {name for file in ahead for name in _token_lengths(file) if name not in own}


def _mark_as_cache(graph: Graph, slot: int) -> None:
    """The output itself, and the tensor that it is inside a branch."""
    tensor = graph.outputs[slot]
    tensor.category = "cache"
    for op in graph.ops:
        if op.body and op.type == "If" and tensor in op.outputs:
            _mark_as_cache(op.body, op.outputs.index(tensor))
