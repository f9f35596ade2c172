"""Plans a graph as TensorFlow runs it: sharing, placement, large sums, constants and temporaries, in that order."""

from floodmark.analyzer.graph.ops import UNTYPED, Graph, Op
from floodmark.analyzer.graph.placement import COPIES, place
from floodmark.analyzer.graph.verify import apply_rule
from floodmark.analyzer.hardware.cards import reserve_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Card
from floodmark.analyzer.runtimes.tensorflow import cpu_scratch, cudnn, gpu_scratch
from floodmark.analyzer.runtimes.tensorflow.gpu_kernels import gpu_kernel
from floodmark.analyzer.runtimes.tensorflow.kernels import keep_constants, mark_sharing
from floodmark.analyzer.runtimes.tensorflow.replicas import reduce_gradients
from floodmark.analyzer.runtimes.tensorflow.sums import accumulate_large_sums
from floodmark.analyzer.units import MIB, format_bytes

_NOMINAL_MEMORY = 256 * MIB  # what the CPU device tells Grappler, whatever the machine has


def plan(traced: Graph, card: Card | None, gpus: int = 1, is_optimized: bool = True, holds_batch: bool = True) -> Graph:
    """Grappler, which rewrites large sums, does not see an eager step."""
    graph = traced.copy()
    if gpus > 1:
        reduce_gradients(graph, gpus)
    mark_sharing(graph)  # before placement: a view lies where its source does
    if card:
        apply_rule(cudnn.size_reserve, graph.walk())
        graph = place(graph, GPU, gpu_kernel, holds_batch)
    if is_optimized:
        memory = card.memory_bytes - reserve_bytes(card) if card else _NOMINAL_MEMORY
        accumulate_large_sums(graph, GPU if card else HOST, memory)
    keep_constants(graph)  # after the sums, which add constants, and whose estimate counts them as activations

    def add_temporaries(op: Op) -> None:
        if card and op.plan.device.is_gpu:
            gpu_scratch.add_temporaries(op, card)
        else:
            cpu_scratch.add_temporaries(op)

    apply_rule(add_temporaries, graph.walk())
    return graph


def assumptions(graph: Graph, card: Card | None) -> list[str]:
    if card is None:
        if any(op.type == cpu_scratch.VOLUME_GRADIENT and op.plan.scratch for op in graph.walk()):
            cache = format_bytes(cpu_scratch.l3_cache_bytes())
            return [f"The scratch of Conv3D's gradient follows the processor's L3 cache: {cache}, as on this machine."]
        return []
    notes = []
    if any(op.type in gpu_scratch.CONVOLUTIONS and op.plan.device.is_gpu for op in graph.walk()):
        notes.append(
            "cuDNN's workspace for convolutions is not counted: it takes more where there is room, and a slower "
            "algorithm where there is none."
        )
    if types := sorted({op.type for op in graph.walk() if op.plan.device == HOST and _has_no_kernel(op)}):
        notes.append(f"These ops have no GPU kernel for their types, and run on the host: {', '.join(types)}.")
    return notes


def _has_no_kernel(op: Op) -> bool:
    """Only for ops that matter to memory: shapes, counters and messages are on the host in every step."""
    ordinary = not op.body and op.type not in (*COPIES, UNTYPED)
    return ordinary and gpu_kernel(op) is None and any(y.nbytes >= MIB for y in op.outputs)
