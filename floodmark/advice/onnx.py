"""What to try on an ONNX model: a narrower type, other session options, and a better order of its nodes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from textwrap import fill, indent

from floodmark.advice import onnx_generation
from floodmark.advice.change import Change, with_edit
from floodmark.analysis import Analysis
from floodmark.analyzer.dataflow.read import read_step
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.orders.blocks import problem_of
from floodmark.analyzer.orders.minimal import minimal_order
from floodmark.analyzer.runtimes.onnxruntime.optimizer.precision import conversion_for
from floodmark.analyzer.runtimes.onnxruntime.session import Session, SessionEdit, session_for
from floodmark.analyzer.settings import Level, Settings
from floodmark.frontends.onnx.source import OnnxSource
from floodmark.frontends.source import Source

_OPTIONS = "# options = onnxruntime.SessionOptions(), as passed to InferenceSession\n"
_LEVELS: dict[Level, str] = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_IN_FILE_ORDER = "options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED"
_NO_REUSE = "options.enable_mem_reuse = False"
_FRESH_PAGES = 4e9  # bytes a second, at about a microsecond for each fault
_MOST_STRETCHES = 400  # a longer list of them is no longer code to paste

_FLOAT16 = """\
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

onnx.save(convert_float_to_float16(onnx.load("model.onnx"), keep_io_types=True), "smaller.onnx"{})"""

_INT8 = """\
from onnxruntime.quantization import quantize_dynamic

quantize_dynamic("model.onnx", "smaller.onnx", op_types_to_quantize=["MatMul"]{})"""

_EXTERNAL = """\
import onnx

onnx.save(onnx.load("model.onnx"), "mapped.onnx", save_as_external_data=True, location="mapped.onnx.data")"""

_MALLOPT = """\
import ctypes

ctypes.CDLL("libc.so.6").mallopt(-3, 128 * 1024)  # M_MMAP_THRESHOLD, on Linux; before the session is made"""
_TUNED = "Have malloc give freed memory back", "a little slower: the system clears each large block anew", 1

_REORDER = """\
import onnx

stretches = [
{stretches}
]
model = onnx.load("model.onnx", load_external_data=False)
constants = [node for node in model.graph.node if node.op_type == "Constant"]
others = [node for node in model.graph.node if node.op_type != "Constant"]
nodes = constants + [node for start, stop in stretches for node in others[start:stop]]
del model.graph.node[:]
model.graph.node.extend(nodes)
onnx.save(model, "smaller.onnx")

"""


def changes(source: Source, analysis: Analysis) -> Iterator[Change]:
    if analysis.step.mode == "training":
        yield from _lighter_optimizers(analysis)
        return
    session = session_for(analysis.settings)
    assert isinstance(source, OnnxSource)
    is_external = any(file.model.external for file in source.files)
    if analysis.step.mode == "generation":
        yield from onnx_generation.changes(source, analysis)
    for change in (*_precisions(analysis, session, is_external), *_storage(is_external)):
        each = "# For each of the folder's models:\n" * (len(source.files) > 1)
        yield replace(change, code=each + change.code)
    if not session.on_gpu:
        yield Change("malloc", *_TUNED, _MALLOPT, with_edit(SessionEdit(tuned_malloc=True)))
    if source.deployment.is_genai:  # which makes its own session
        return
    yield from _session_options(analysis, session)
    yield from _orders(source, analysis.settings)


def _lighter_optimizers(analysis: Analysis) -> Iterator[Change]:
    if analysis.step.trainer.optimizer != "sgd":
        code = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
        cost = "trains differently: the learning rate needs tuning again"
        yield Change("optimizer", "Use SGD, which has no state", cost, 2, code, lambda s: s.having(optimizer="sgd"))


def _precisions(analysis: Analysis, session: Session, is_external: bool) -> Iterator[Change]:
    if conversion_for(analysis.settings.changes.precision):
        return
    cost = "changes the model's results slightly: check its accuracy"
    if session.on_gpu:  # the CPU widens it again for most kernels
        title = "Convert the model to float16"
        code = _FLOAT16.format(onnx_generation.WITH_EXTERNAL_DATA * is_external)
        yield Change("precision", title, cost, 2, code, lambda settings: settings.having(precision="float16"))
    elif any(op.type.endswith(("MatMul", "Gemm")) for op in analysis.step.graph.walk()):
        title = "Quantize the weights of matrix products to 8 bits"
        code = _INT8.format(", use_external_data_format=True" * is_external)
        yield Change("precision", title, cost, 2, code, lambda settings: settings.having(precision="int8"))


def _storage(is_external: bool) -> Iterator[Change]:
    if not is_external:
        title = "Save the weights as external data, which is mapped and not copied"
        yield Change("storage", title, "none", 0, _EXTERNAL, with_edit(SessionEdit(external_data=True)))


def chained(codes: Iterable[str]) -> Iterator[str]:
    """Of changes that are made together, each reads the file that the last one wrote."""
    latest = "model"
    for number, code in enumerate(codes):
        if latest != "model":
            code = code.replace('"smaller.onnx', f'"smaller{number}.onnx').replace('"model.onnx"', f'"{latest}.onnx"')
        latest = next(iter(re.findall(r'"((?:smaller\d*|mapped))\.onnx"', code)[-1:]), latest)
        yield code


def _with_page_faults(analysis: Analysis) -> float:
    """The ratio of times, where the system clears and maps each tensor's pages anew."""
    timeline = analysis.execution.timeline
    allocated = sum(life.nbytes for life in timeline.lifetimes if life.op)
    return 1 + allocated / _FRESH_PAGES / max(analysis.seconds, 1e-9)


def _session_options(analysis: Analysis, session: Session) -> Iterator[Change]:
    def option(kind: str, title: str, cost: str, code: str, edit: SessionEdit) -> Change:
        return Change(kind, title, cost, 1, _OPTIONS + code, with_edit(edit))

    slower = "a little slower: more allocations in each run"
    title = "Free each buffer at once, without keeping it for reuse"
    yield option("reuse", title, slower, _NO_REUSE, SessionEdit(reuse=False))
    code = "options.enable_mem_pattern = False"
    yield option("pattern", "Turn the memory pattern off", slower, code, SessionEdit(pattern=False))
    if not session.on_gpu:
        code = f"options.enable_cpu_mem_arena = False\noptions.enable_mem_pattern = False\n\n{_MALLOPT}"
        edit = SessionEdit(arena=False, pattern=False, tuned_malloc=True)  # or the heap would keep what it frees
        yield replace(option("pattern", "Turn the arena off", slower, code, edit), slowdown=_with_page_faults(analysis))
    for level, constant in _LEVELS.items():
        if level != session.level:
            code = f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{constant}"
            cost = "none: it is the default" if level == "all" else "slower: fewer fused kernels"
            yield option(
                "optimization", f'Set the graph optimisation to "{level}"', cost, code, SessionEdit(level=level)
            )


def _orders(source: OnnxSource, settings: Settings) -> Iterator[Change]:
    code = f"{_OPTIONS}{_IN_FILE_ORDER}"
    yield Change("order", "Run the nodes in the file's order", "none", 0, code, with_edit(SessionEdit(file_order=True)))
    order = _minimal_positions(source, settings)
    stretches = [[place for _, place in run] for _, run in groupby(enumerate(order), lambda pair: pair[1] - pair[0])]
    if 1 < len(stretches) <= _MOST_STRETCHES:
        listed = indent(fill(" ".join(f"({run[0]},{run[-1] + 1})," for run in stretches), 100), "    ")
        yield Change(
            "order",
            "Reorder the nodes so that tensors are freed sooner",
            "a little slower: more allocations in each run",
            1,
            f"{_REORDER.format(stretches=listed)}{code}\n{_NO_REUSE}",
            with_edit(SessionEdit(node_order=tuple(order), file_order=True, reuse=False)),
        )


def _minimal_positions(source: OnnxSource, settings: Settings) -> list[int]:
    """The file's nodes, Constants aside, by their positions and in the order with the lowest peak."""
    if (dataflow := source.file_graph(settings)) is None:
        return []
    graph = read_step(dataflow).graph
    order = minimal_order(problem_of(graph, HOST)).order
    indices = dict.fromkeys(graph.ops[at].attrs["index"] for at in order if "index" in graph.ops[at].attrs)
    position = {index: at for at, index in enumerate(source.node_indices())}
    return [position[index] for index in indices]
