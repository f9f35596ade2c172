"""What making a session allocates and frees, in order. No input's size plays a part.

The file is parsed, each stored tensor is copied out of it, the optimiser makes new weights of old ones, and kernels
pack theirs into a layout of their own (InferenceSession::Initialize). External data is mapped, not read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from floodmark.analyzer.graph.step import Event
from floodmark.analyzer.onnx_ir.net import Fact, Model, Node
from floodmark.analyzer.onnx_ir.operators import MS, words
from floodmark.analyzer.runtimes.onnxruntime.heap import Heap
from floodmark.analyzer.units import KIB, byte_size

GATHERS = ("Gather", f"{MS}GatherBlockQuantized")
_BYTES_PER_NODE = 3600  # as parsed, in the graph, and as a kernel: python -m benchmarks.onnx_nodes
_READ_BUFFER = 4096 * KIB
_READ = "mapped and read"  # in the place of a block
_SMALL = 16 * KIB  # such tensors are only added up
_COPIES_OF_ATTRIBUTES = 3  # in the parsed file, in the graph's node, and in the kernel
_BYTES_PER_TREE_NODE = 88  # in the kernel's own trees, and in the map that it builds them with

# The inputs that a CPU kernel packs when they are constant.
_PACKED_FLOATS = dict.fromkeys(words(f"MatMul Gemm ConvTranspose {MS}FusedGemm {MS}FusedMatMul {MS}Attention"), (1,))
_PACKED = {
    **dict.fromkeys(words(f"MatMulInteger {MS}DynamicQuantizeMatMul {MS}MatMulIntegerToFloat {MS}QAttention"), (1,)),
    **dict.fromkeys(words(f"QLinearMatMul QLinearConv {MS}QLinearConv {MS}QGemm"), (3,)),
    **dict.fromkeys(("LSTM", "GRU", f"{MS}DynamicQuantizeLSTM"), (1, 2)),
    f"{MS}MatMulNBits": (1,),
}


class Ledger:
    """Made before the optimiser runs, and closed after it."""

    def __init__(self, model: Model) -> None:
        self._model, self._events = model, list[Event]()
        self._held: dict[str, tuple[str, int]] = {}  # a constant -> its block and size; no block where it is mapped
        nodes = list(model.net.walk())
        rest = _BYTES_PER_NODE * (len(nodes) + len(model.constants)) + sum(map(_tree_bytes, nodes))
        for name, fact in model.constants.items():
            if name in model.attribute_weights:
                rest += _COPIES_OF_ATTRIBUTES * _size(fact)
            elif _size(fact) < _SMALL:
                rest += _size(fact)
            else:
                self._held[name] = "" if name in model.external else f"{name} as parsed", _size(fact)
        stored = [(name, block, size) for name, (block, size) in self._held.items() if block]
        self._events += [("add", "", rest), *(("copy", block, size) for _, block, size in stored)]
        self._free([self._allocate(_READ_BUFFER, "copy")] if stored else [])
        for name, block, size in stored:
            self._held[name] = self._allocate(size)
            self._events.append(("free", block, 0))

    def close(self, on_gpu: bool) -> list[Event]:
        self._follow_optimiser()
        readers: dict[str, list[Node]] = {}
        for node in self._model.net.walk():
            for name in node.inputs:
                readers.setdefault(name, []).append(node)
        used = {*self._model.net.free_names(), *self._model.attribute_weights}
        self._events.append(("weights", "", sum(_size(self._model.constants[name]) for name in used)))
        self._release([name for name in self._held if name not in used])
        if on_gpu:
            for name in list(self._held):
                self._read([name])
                self._release([name])
        else:
            self._pack(Counter({name: len(nodes) for name, nodes in readers.items()}))
        for name, (block, size) in self._held.items():
            if not block:
                is_table = all(node.op in GATHERS and node.inputs[1] != name for node in readers.get(name, ()))
                self._events.append(("table" if is_table else "add", name, size))
        return self._events

    def _follow_optimiser(self) -> None:
        """What a pass has replaced is freed when the pass ends."""
        replaced: list[tuple[str, int]] = []
        for made in [*self._model.derived, None]:
            if made is None:
                self._free(replaced)
                replaced = []
            elif (size := _size(self._model.constants[made.name])) >= _SMALL:
                sources = [self._held[name] for name in made.sources if name in self._held]
                mapped = sum(length for block, length in sources if not block)
                replaced += [self._held[made.name]] if made.name in self._held else []
                copied = max([_SMALL, *(length for _, length in sources)])
                temporaries = [self._allocate(copied, "copy" if n else "borrow") for n in range(made.temporaries)]
                self._held[made.name] = self._allocate(size)
                self._events += [("add", "", mapped), ("add", "", -mapped)]  # it is mapped for this alone
                self._free(temporaries)

    def _pack(self, uses: Counter[str]) -> None:
        """Each kernel packs a copy, and drops it if another has an equal one. Originals go with their last reader."""
        packed = set()
        namesakes = Counter(map(_in_file, self._held))  # in several branches; the runtime loses count of those
        for node in _in_order_of_creation(self._model):
            for name in _packed_inputs(node, self._model):
                if name in self._held:
                    self._read([name])
                    size, form = self._held[name][1] + _beside_packed(node), (_in_file(name), node.attrs.get("transB"))
                    if form in packed:
                        self._free([self._allocate(size, "borrow")])
                    else:
                        self._allocate(size)
                    packed.add(form)
                    uses[name] -= 1
                    if not uses[name] and namesakes[_in_file(name)] == 1:
                        self._release([name])

    def _allocate(self, size: int, verb: str = "allocate") -> tuple[str, int]:
        block = str(len(self._events))
        self._events.append((verb, block, size))
        return block, size

    def _read(self, names: Iterable[str]) -> None:
        """The pages of a mapped tensor count once they are read."""
        for name in names:
            if name in self._held and not self._held[name][0]:
                self._events.append(("add", name, self._held[name][1]))
                self._held[name] = _READ, self._held[name][1]

    def _release(self, names: Iterable[str]) -> None:
        self._free([self._held.pop(name) for name in names])

    def _free(self, blocks: Iterable[tuple[str, int]]) -> None:
        self._events += [
            ("add", "", -size) if block == _READ else ("free", block, 0) for block, size in blocks if block
        ]


def load(heap: Heap, session: str, events: Sequence[Event]) -> None:
    for verb, block, size in events:
        if verb in ("allocate", "borrow", "copy"):
            heap.allocate((session, block), size, verb)
        elif verb == "free":
            heap.free((session, block))
        elif verb == "add":
            heap.add(size)


def _in_file(name: str) -> str:
    """Without what makes it unique among the graphs of a model."""
    return name.partition("#")[0]


def _size(fact: Fact) -> int:
    return byte_size(fact.sizes, fact.dtype)


def _tree_bytes(node: Node) -> int:
    return _BYTES_PER_TREE_NODE * int(node.attrs.get("tree_nodes", 0))


def _in_order_of_creation(model: Model) -> Iterator[Node]:
    nets = [model.net]
    for net in nets:
        yield from sorted(net.nodes, key=lambda node: node.index)
        nets += [body for node in net.nodes for body in node.bodies.values()]


def _packed_inputs(node: Node, model: Model) -> list[str]:
    names = [node.input(slot) for slot in _PACKED.get(node.op) or _PACKED_FLOATS.get(node.op, ())]
    names = [name for name in names if name in model.constants and name not in model.overridable]
    return [name for name in names if node.op in _PACKED or model.constants[name].dtype == "float32"]


def _beside_packed(node: Node) -> int:
    """At accuracy level 4, four-bit weights are packed with a scale and a sum for each block, both float32."""
    if node.op != f"{MS}MatMulNBits" or node.attrs.get("accuracy_level") != 4:
        return 0
    return 2 * 4 * int(node.attrs["N"]) * -(-int(node.attrs["K"]) // int(node.attrs["block_size"]))
