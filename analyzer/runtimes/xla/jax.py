"""What JAX does around XLA: its share of the card, the batch that it fetches ahead, and cuDNN's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.graph.placement import is_fed
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.graph.verify import apply_rule
from floodmark.analyzer.hardware.cards import context_bytes, cuda_total_bytes, find_card
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.memory.cudnn import CELLS, FIXED_WORKSPACE
from floodmark.analyzer.memory.host import process_bytes
from floodmark.analyzer.runtimes.xla import Xla
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import GIB, byte_size

DEFAULT_SHARE = 0.75  # of the total that CUDA has, whether it is taken at once or as needed
_CPU_UNCERTAINTY = 0.5
_ON_THE_CPU = (
    "The tensors are those that XLA's GPU compiler would assign. What its CPU compiler adds counts as scratch."
)
_BOUNDLESS = 2**20 * GIB


class Jax(Xla):
    def __init__(self, step: Step, settings: Settings) -> None:
        self._has_card, self._share = settings.card is not None, step.cards.pool_share or DEFAULT_SHARE
        card = settings.card or replace(find_card("A100"), memory_bytes=_BOUNDLESS)
        apply_rule(_size_cudnn_buffers, step.graph.walk())
        self._batch = sum(x.nbytes for x in step.graph.inputs if is_fed(x)) * (step.origin.framework == "keras")
        super().__init__(step, replace(settings, card=card))
        self._process, self._compiled_bytes = process_bytes(step, self._has_card), step.host.compiled_bytes

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        if not self._has_card:
            return self._on_cpu(order)
        execution = super().execute(order)
        execution.demands[GPU].allocator += self._batch  # Keras sends the next one ahead
        if self._share == DEFAULT_SHARE:
            execution.assumptions.append(
                "JAX uses at most 75% of the card. XLA_PYTHON_CLIENT_MEM_FRACTION changes that."
            )
        return execution

    def _reserve(self) -> int:
        memory = self._card.memory_bytes
        return max(memory - int(cuda_total_bytes(self._card) * self._share), context_bytes(self._card))

    def _on_cpu(self, order: Sequence[int] | None) -> Execution:
        graph = self._compiled.graph(order)
        graph.inputs += self._lowering.constants
        as_on_gpu = simulate(graph)
        timeline = Timeline(as_on_gpu.steps, [replace(life, device=HOST) for life in as_on_gpu.lifetimes])
        at, given = timeline.peak_step(HOST), sum(life.nbytes for life in timeline.lifetimes if life.op is None)
        if (more := given + self._compiled_bytes - timeline.peak(HOST)) > 0:
            tensor = Tensor("what XLA's CPU compiler assigns beyond that", (more,), "uint8", role="scratch")
            buffer = 1 + max(life.buffer for life in timeline.lifetimes)
            extra = Lifetime(tensor, timeline.steps[at], buffer, at, at + 1, more, 1, HOST, "scratch")
            timeline = Timeline(timeline.steps, [*timeline.lifetimes, extra])
        peak = timeline.peak(HOST)
        # A call hands back its results before its thread lets go of its buffers, so the next may begin beside them.
        high = peak + self._compiled_bytes
        return Execution(timeline, {HOST: Demand(peak, high, high, self._process, _CPU_UNCERTAINTY)}, 0, [_ON_THE_CPU])


def _size_cudnn_buffers(op: Op) -> None:
    if op.type == "cudnn_attention_gradient":  # the queries' gradient is summed in float32
        op.plan.scratch = byte_size(op.inputs[0].shape, "float32")
    if op.type.startswith("cudnn_lstm"):
        (batch, steps, features), (directions, _, units), cell = op.inputs[0].shape, op.inputs[1].shape, CELLS["lstm"]
        workspace = directions * cell.workspace_bytes(steps, batch, features, units, "float32")
        op.plan.scratch = workspace + op.inputs[3].nbytes + FIXED_WORKSPACE
        if op.type == "cudnn_lstm":  # JAX takes cuDNN's count of bytes for a count of float32 elements
            reserve = op.outputs[-1]
            reserve.shape = (byte_size((cell.reserved, steps, batch, directions, units), "float32"),)
            reserve.__post_init__()
