"""Joins the runs of one or more sessions into one graph, in which each run is an op with a body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Graph, Op, OpRole, Tensor
from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx.file import OnnxFile, Run
from floodmark.frontends.onnx.sizes import symbols_of

SESSION_RUN = "SessionRun"


class Runs:
    def __init__(self, files: Sequence[OnnxFile], settings: Settings, passes: Passes) -> None:
        self.files, self.settings, self.passes = files, settings, passes
        self.graph, self.made = Graph([], [], []), list[Run]()
        self.handed_on: list[Tensor] = []  # results that a later run may be fed
        self._weights: dict[tuple[str, str], Tensor] = {}
        known = {name for file in files for name in self._names(file)}
        for name in settings.sizes.dims:
            if name not in known and name.rpartition(".")[0] not in known:
                listed = ", ".join(sorted({name for file in files for name in symbols_of(file.axes)}))
                raise FloodmarkError(f"The model has no dimension {name!r}. Its dimensions are: {listed}.")

    def _names(self, file: OnnxFile) -> set[str]:
        return symbols_of(file.axes) | file.program(self.passes, self.settings).names

    def sized(self, file: OnnxFile, dims: Mapping[str, int]) -> Run:
        """Under those of the sizes that this file has. What it is fed by an earlier run has that run's sizes."""
        names, given = self._names(file), {**self.settings.sizes.dims, **dims}
        own = {name: size for name, size in given.items() if name in names or name.rpartition(".")[0] in names}
        for name, axes in file.axes.items():
            if fed := self._source(file, name):
                own = {
                    dim: size for dim, size in zip(axes[1:], fed.shape[1:], strict=True) if isinstance(dim, str)
                } | own
        shapes = {name: shape for name, shape in self.settings.sizes.input_shapes.items() if name in ("", *file.axes)}
        return file.run(self.settings.having(dims=own, input_shapes=shapes), self.passes)

    def _source(self, file: OnnxFile, name: str) -> Tensor | None:
        """The latest result that has this input's type, and its fixed sizes."""
        axes = file.axes[name]
        if not any(isinstance(dim, int) and dim > 1 for dim in axes) or name in (cache.past for cache in file.caches):
            return None
        for tensor in reversed(self.handed_on):
            is_like = tensor.dtype == file.model.declared[name].dtype and len(tensor.shape) == len(axes)
            if is_like and all(isinstance(d, str) or d == size for d, size in zip(axes, tensor.shape, strict=True)):
                return tensor
        return None

    def add(self, run: Run, label: str, given: Mapping[str, Tensor], role: OpRole | None = None) -> dict[str, Tensor]:
        """Its outputs, by name. An input that is not `given` is an earlier result like it, or else is the caller's."""
        file, body, count = run.file, run.graph, len(run.sizes.inputs)
        spare, arguments, fed = self.handed_on[:], [], []
        for name, inner in zip(run.sizes.inputs, body.inputs, strict=False):
            like = (x for x in spare if (x.shape, x.dtype) == (inner.shape, inner.dtype) and "float" in x.dtype)
            if (outer := given.get(name) or next(like, None)) is None:
                fed.append(outer := replace(inner, name=f"{label}/{name}"))
            spare = [tensor for tensor in spare if tensor is not outer]
            arguments.append(outer)
        prefix = f"{PurePath(file.name).stem}/" if len(self.files) > 1 else ""
        for op in body.walk():
            op.role, op.layer = role, prefix + op.layer
        for inner in body.inputs[count:]:
            if (file.name, inner.name) not in self._weights:
                weight = replace(inner, name=prefix + inner.name, layer=inner.layer and prefix + inner.layer)
                self.graph.inputs.append(self._weights.setdefault((file.name, inner.name), weight))
            arguments.append(self._weights[file.name, inner.name])
        outputs = [replace(inner, name=f"{label}/{inner.name}") for inner in body.outputs]
        if fed:
            self.append(Op(f"{label}/feed", "Feed", [], fed, role=role))
        self.append(Op(label, SESSION_RUN, arguments, outputs, "", attrs={"session": file.name}, role=role, body=body))
        self.made.append(run)
        return dict(zip(file.model.net.outputs, outputs, strict=True))

    def append(self, op: Op) -> None:
        op.after = tuple(self.graph.ops[-1:])
        self.graph.ops.append(op)

    def run_ahead(self, file: OnnxFile, dims: Mapping[str, int]) -> None:
        """Its results stay to the end, and feed the runs that follow."""
        outputs = list(self.add(self.sized(file, dims), PurePath(file.name).stem, {}).values())
        self.graph.outputs += outputs
        self.handed_on += outputs
