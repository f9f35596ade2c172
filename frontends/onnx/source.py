"""An ONNX model, read once and analysed at any size."""

from __future__ import annotations

from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import onnx

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.dataflow.write import write_graph, write_step
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.onnx_ir.net import Model
from floodmark.analyzer.onnx_ir.operators import MS, SIZE_INPUTS
from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Framework, Step
from floodmark.frontends.onnx.inference import INVALID, Inference
from floodmark.frontends.onnx.layers import describe_layers
from floodmark.frontends.onnx.limits import MAX_NODES
from floodmark.frontends.onnx.parse import parse
from floodmark.frontends.onnx.resolve import Program, Resolver
from floodmark.frontends.onnx.sizes import bind_inputs
from floodmark.frontends.onnx.wire import read_structure
from floodmark.frontends.source import PassesFor

if TYPE_CHECKING:
    import networkx as nx

_KEPT_PROGRAMS = 8


class OnnxSource:
    """Between reading the model and sizing it, the runtime's passes rewrite it, as Grappler does a traced step."""

    framework: Framework | None = "onnx"

    @collector_paused()
    def __init__(self, model: Path | onnx.ModelProto, passes_for: PassesFor) -> None:
        if isinstance(model, Path):
            self._model = parse(read_structure(model), model.absolute().parent.resolve())
        else:
            self._model = parse(model, None)
        self._passes_for = passes_for
        self._parameters = _count_parameters(self._model)
        self._programs: dict[object, Program] = {}
        self._lock = Lock()

    @collector_paused()
    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        try:
            return write_step(self._step(settings))
        except INVALID as error:
            raise FloodmarkError(f"The ONNX graph has a malformed node ({error!r:.120}). Run onnx.checker.") from error

    def file_graph(self, settings: Settings) -> nx.MultiDiGraph[str] | None:
        """The nodes as the file has them, each with its `index` there. None if some come from functions."""
        if any(node.index >= MAX_NODES for node in self._model.net.nodes):
            return None
        return write_graph(Resolver(Program(self._model), bind_inputs(self._model, settings)).graph())

    def node_indices(self) -> list[int]:
        return sorted(node.index for node in self._model.net.nodes)

    def _step(self, settings: Settings) -> Step:
        passes, sizes = self._passes_for(settings), bind_inputs(self._model, settings)
        resolver = Resolver(self._program(passes), sizes)
        graph = resolver.graph()
        step = Step(
            graph,
            settings.mode or "inference",
            sizes.batch,
            passes.runtime,
            passes.version,
            self._parameters,
            describe_layers(graph, self._model.layer_types),
            self.framework,
            dims=sizes.dims | sizes.values,
            input_shapes={name: fact.sizes for name, fact in sizes.inputs.items()},
            warnings=[*self._model.warnings, *resolver.warnings],
        )
        passes.complete(step)
        return step

    def _program(self, passes: Passes) -> Program:
        with self._lock:
            if passes.key not in self._programs:
                if len(self._programs) == _KEPT_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
                model = self._model.copy()
                passes.rewrite(model, Inference(model.opsets, concrete=False))
                self._programs[passes.key] = Program(model)
            return self._programs[passes.key]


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
