"""An ONNX model, or a folder of them, read once and analysed at any size."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.dataflow.read import read_step
from floodmark.analyzer.dataflow.write import write_graph, write_step
from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.graph.step import Origin, Step, Tokens
from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx.deployment import Deployment, deployment_at
from floodmark.frontends.onnx.file import OnnxFile, Run
from floodmark.frontends.onnx.generation import BUFFER_LENGTH, Generation
from floodmark.frontends.onnx.inference import INVALID
from floodmark.frontends.onnx.layers import describe_layers
from floodmark.frontends.onnx.limits import MAX_NODES
from floodmark.frontends.onnx.resolve import Resolver
from floodmark.frontends.onnx.runs import Runs
from floodmark.frontends.source import Offer, PassesFor, Source

if TYPE_CHECKING:
    import networkx as nx


_IN_ANY_MODE = "mode", "batch", "dims", "input_shapes", "prompt", "new_tokens", "precision", "edits", "gpus", "place"
_WAYS_OUT = {
    **dict.fromkeys(("lora", "quantize"), "That is Keras's. For an ONNX model, try --precision int8."),
    **dict.fromkeys(("optimizer", "loss"), "That is for --mode training."),
    "runtime": "It runs under onnxruntime. Leave it out.",
    "backend": "That, like a log of PyTorch's, is for other models. Leave it out.",
}


class OnnxSource(Source):
    framework = "onnx"

    @collector_paused()
    def __init__(self, model: Path | onnx.ModelProto, passes_for: PassesFor) -> None:
        self.deployment = deployment_at(model) if isinstance(model, Path) else Deployment([])
        self.files = [OnnxFile(x, self.deployment.head_size) for x in self.deployment.paths] or [OnnxFile(model)]
        if len({path.parent for path in self.deployment.paths}) > 1:  # each is a model.onnx in a folder of its own
            for file, path in zip(self.files, self.deployment.paths, strict=True):
                file.name = f"{path.parent.name}_{path.name}".replace("_model", "", 1)
        self._passes_for = passes_for

    def offer(self, settings: Settings) -> Offer:
        own = ("optimizer", "loss") if settings.mode == "training" else vars(settings.session)
        subject = f"An ONNX model in {settings.mode or 'inference'}"
        return Offer(subject, (*_IN_ANY_MODE, *own), {"runtime": ["onnxruntime"]}, _WAYS_OUT)

    @collector_paused()
    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        return write_step(self._checked_step(settings))

    @collector_paused()
    def step(self, settings: Settings) -> Step:
        """Each call makes a step afresh, so the way through networkx, which is half of its time, adds nothing.

        It is needed where an order names nodes, and where runs or loops share a body.
        """
        step = self._checked_step(settings)
        is_whole = (
            settings.order == "runtime" and step.mode == "inference" and not any(op.body for op in step.graph.ops)
        )
        return step if is_whole else read_step(write_step(step))

    def _checked_step(self, settings: Settings) -> Step:
        try:
            return self._step(settings)
        except UnboundDimensionError as error:
            if settings.mode == "generation" or not any(file.caches for file in self.files):
                raise
            hint = "For a whole generation, give --prompt and --new-tokens."
            raise UnboundDimensionError(f"{error} {hint}", error.names) from None
        except INVALID as error:
            raise FloodmarkError(f"The ONNX graph has a malformed node ({error!r:.120}). Run onnx.checker.") from error

    def file_graph(self, settings: Settings) -> nx.MultiDiGraph[str] | None:
        """The nodes as the file has them, each with its `index` there. None unless the step is just those."""
        file = self.files[0]
        if self.files[1:] or settings.mode == "generation" or any(x.index >= MAX_NODES for x in file.model.net.nodes):
            return None
        return write_graph(Resolver(file.as_stored, file.run(settings, self._passes_for(settings)).sizes).graph())

    def node_indices(self) -> list[int]:
        return sorted(node.index for node in self.files[0].model.net.nodes)

    def following(self, target: str, settings: Settings) -> list[str]:
        return [name for file in self.files for name in file.lengths.following(target, settings.sizes.dims)]

    def _step(self, settings: Settings) -> Step:
        passes = self._passes_for(settings)
        if settings.mode == "generation":
            step = self._generation(settings, passes)
        elif len(self.files) == 1:
            run = self.files[0].run(settings, passes)
            step = self._described(run.graph, [run], settings, passes)
        elif settings.mode == "training":
            raise FloodmarkError(f"One model is trained at a time. Give its file, such as {self.files[0].name}.")
        else:
            runs = Runs(self.files, settings, passes)
            for file in self.files:
                runs.run_ahead(file, {})
            step = self._described(runs.graph, runs.made, settings, passes)
            step.assumptions.append("The models stay loaded, and run one after the other.")
        passes.complete(step)
        return step

    def _generation(self, settings: Settings, passes: Passes) -> Step:
        dims = dict(settings.sizes.dims)
        buffer_length = dims.pop(BUFFER_LENGTH, None) if self.deployment.shares_buffer else None
        batch, beams = settings.sizes.batch or dims.get("batch_size") or 1, self.deployment.beams
        if beams > 1:  # each is a sequence of its own
            dims.pop("batch_size", None)
            settings = settings.having(batch=batch * beams)
        runs = Runs(self.files, settings.having(dims=dims), passes)
        made = Generation(runs, self.deployment, buffer_length)
        step = self._described(runs.graph, runs.made, settings, passes)
        step.dims = dict(settings.sizes.dims)
        step.tokens.prompt, step.tokens.new_tokens, step.tokens.cache_bytes_per_token = (
            made.prompt,
            made.new_tokens,
            made.bytes_per_token,
        )
        step.tokens.positions_used = made.start + made.new_tokens
        if made.buffer and not made.decoder.lengths.past:
            step.tokens.positions = min(step.tokens.positions or made.buffer, made.buffer)
        if beams > 1:
            step.batch = batch
            step.assumptions.append(f"genai_config.json asks for {beams:,} beams, each with a cache of its own.")
        step.assumptions += made.assumptions
        step.warnings += made.warnings
        return step

    def _described(self, graph: Graph, runs: list[Run], settings: Settings, passes: Passes) -> Step:
        limited = [run for run in runs if run.file.caches or settings.mode != "generation"]
        limits = [(run.file.positions.limit, run.positions_used) for run in limited if run.file.positions]
        longest = self.deployment.positions, max(run.positions_used for run in runs)
        positions, used = min(limits, key=lambda pair: pair[0] - pair[1], default=longest)
        shown = {run.file.name: run for run in reversed(runs)}  # the first run of each
        layered = graph if graph is runs[0].graph else _first_runs(graph)
        return Step(
            graph,
            settings.mode or "inference",
            runs[-1].sizes.batch,
            passes.runtime,
            sum(file.parameters for file in self.files),
            describe_layers(
                layered, {name: kind for file in self.files for name, kind in file.model.layer_types.items()}
            ),
            origin=Origin(self.framework, runtime_version=passes.version),
            dims={name: size for run in runs for name, size in (run.sizes.dims | run.sizes.values).items()},
            input_shapes={name: fact.sizes for run in shown.values() for name, fact in run.sizes.inputs.items()},
            assumptions=list(self.deployment.assumptions),
            warnings=list(dict.fromkeys(warning for run in runs for warning in run.warnings)),
            gaps=list(dict.fromkeys([*self.deployment.gaps, *(gap for run in runs for gap in run.gaps)])),
            sessions={run.file.name: run.model.loading for run in runs},
            tokens=Tokens(positions=positions, positions_used=used),
        )


def _first_runs(graph: Graph) -> Graph:
    """The ops of each session's first run, which give its layers their sizes."""
    bodies = {op.attrs["session"]: op.body for op in reversed(graph.ops) if op.body}
    ordered = list(reversed(bodies.values()))
    return Graph([op for body in ordered for op in body.ops], [], [y for body in ordered for y in body.outputs])
