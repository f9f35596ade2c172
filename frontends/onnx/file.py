"""One ONNX file: what is found out about it once, and its graph at given sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from threading import Lock

import onnx

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Graph, Shape
from floodmark.analyzer.onnx_ir.net import UNKNOWN, Model
from floodmark.analyzer.onnx_ir.operators import MS, SIZE_INPUTS
from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx.cache import Cache, find_caches
from floodmark.frontends.onnx.declared import by_declared_output
from floodmark.frontends.onnx.edits import GraphEdit
from floodmark.frontends.onnx.inference import Inference
from floodmark.frontends.onnx.lengths import Lengths
from floodmark.frontends.onnx.parse import parse
from floodmark.frontends.onnx.positions import find_positions
from floodmark.frontends.onnx.resolve import Program, Resolver
from floodmark.frontends.onnx.sizes import Sizes, bind_inputs, declared_axes
from floodmark.frontends.onnx.ties import tie_lengths
from floodmark.frontends.onnx.wire import read_structure

_KEPT_PROGRAMS = 8


@dataclass
class Run:
    """One run of a file's session. The graph's inputs are the model's, and then its weights."""

    file: OnnxFile
    model: Model  # as the runtime has rewritten it
    graph: Graph
    sizes: Sizes
    warnings: list[str]
    positions_used: int
    gaps: list[Gap]


class OnnxFile:
    """Between reading the model and sizing it, the runtime's passes rewrite it, as Grappler does a traced step."""

    def __init__(self, model: Path | onnx.ModelProto, head_size: int = 1) -> None:
        self._head_size = head_size
        if isinstance(model, Path):
            self.name, self.model = model.name, parse(read_structure(model), model.absolute().parent.resolve())
        else:
            self.name, self.model = "the model", parse(model, None)
        self.parameters = _count_parameters(self.model)
        self.axes = declared_axes(self.model)
        self.caches: list[Cache] = find_caches(self.model)
        self.positions = find_positions(self.model)
        self._programs: dict[object, Program] = {}
        self._lock = Lock()

    @cached_property
    def as_stored(self) -> Program:
        return Program(self.model)

    @cached_property
    def switch(self) -> str | None:
        """The input with which a merged decoder chooses between its branches, with and without a past."""
        flags = [
            name for name in self.axes if self.model.declared[name].dtype == "bool" and self.axes[name] in ((), (1,))
        ]
        return next((name for name in flags if self.caches and name in self.as_stored.wanted), None)

    @cached_property
    def lengths(self) -> Lengths:
        def probe(dims: Mapping[str, int]) -> Mapping[str, Shape]:
            chosen = {self.switch: 1} if self.switch else {}
            return self._shapes(
                self.as_stored, bind_inputs(self.model, Settings().having(dims={**dims, **chosen}), Lengths())
            )

        return tie_lengths(self.model, self.caches, bool(self.switch), probe, self._head_size)

    def run(self, settings: Settings, passes: Passes) -> Run:
        program = self.program(passes, settings)
        sizes = bind_inputs(program.model, settings, self.lengths)
        past, new, total = self.lengths.given(sizes.dims)
        used = total or (past or 0) + (new or 0)
        try:
            resolver, graph = self._resolve(program, sizes)
        except FloodmarkError as error:
            if self.lengths.contradicts(sizes.dims):
                raise self.lengths.contradiction(sizes.dims) from error
            if self.positions and (used := used or _longest_tokens(sizes)) > self.positions.limit:
                limit = f"{self.name} takes at most {self.positions.limit:,} positions, not {used:,}"
                raise FloodmarkError(f"{limit}. Use fewer tokens.") from error
            raise
        if self.positions and (indices := resolver.facts.get(self.positions.indices, UNKNOWN)).rank > 0:
            used = used or indices.sizes[-1]
        warnings = [*self.model.warnings, *resolver.warnings]
        return Run(self, program.model, graph, resolver.sizes, warnings, used, list(resolver.gaps))

    def _resolve(self, program: Program, sizes: Sizes) -> tuple[Resolver, Graph]:
        resolver = Resolver(program, sizes)
        try:
            return resolver, resolver.graph()
        except UnboundDimensionError as error:
            settled = by_declared_output(
                self.model, sizes, resolver.wanted_scalar, error, partial(self._shapes, program)
            )
        return (resolver := Resolver(program, settled)), resolver.graph()

    def _shapes(self, program: Program, sizes: Sizes) -> dict[str, Shape]:
        outputs = Resolver(program, sizes).graph().outputs
        return {name: tensor.shape for name, tensor in zip(self.model.net.outputs, outputs, strict=True)}

    def program(self, passes: Passes, settings: Settings) -> Program:
        edits = tuple(
            edit for edit in settings.changes.edits if isinstance(edit, GraphEdit) and self.name in edit.files
        )
        with self._lock:
            if (key := (passes.key, edits)) not in self._programs:
                if len(self._programs) == _KEPT_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
                model = self.model.copy()
                for edit in edits:
                    edit.apply(model)
                passes.rewrite(model, Inference(model.opsets, concrete=False))
                self._programs[key] = Program(model)
            return self._programs[key]


def _longest_tokens(sizes: Sizes) -> int:
    return max((x.sizes[-1] for x in sizes.inputs.values() if "int" in x.dtype and x.rank == 2), default=0)


def _count_parameters(model: Model) -> int:
    """The elements of the stored tensors that ops compute with: not shapes, scalars or scales."""
    counts = {}
    for node in model.net.walk():
        if node.op in (f"{MS}MatMulNBits", f"{MS}MatMulBnb4"):
            counts[node.input(1)] = node.attrs.get("K", 0) * node.attrs.get("N", 0)
            continue
        for slot, name in enumerate(node.inputs[:1] if node.op.endswith("uantizeLinear") else node.inputs):
            fact = model.constants.get(name)
            if fact and fact.shape and fact.dtype not in ("int64", "bool") and slot not in SIZE_INPUTS.get(node.op, ()):
                counts[name] = fact.size
    return sum(count for count in counts.values() if isinstance(count, int))
