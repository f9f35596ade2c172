"""Writes a step's operators down as the ops of a graph, with the moment at which each storage is freed."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import RELEASE, UNTYPED, Graph, Op, OpRole, Phase, Tensor
from floodmark.analyzer.graph.placement import COPY_TO_GPU, COPY_TO_HOST
from floodmark.analyzer.hardware import devices
from floodmark.frontends.backends.torch import faking, internals, sparse
from floodmark.frontends.backends.torch.card.ledger import Block, Ledger
from floodmark.frontends.backends.torch.card.shown import shown
from floodmark.frontends.backends.torch.card.temporaries import NONE, Temporaries
from floodmark.frontends.tracing.specs import dtype_name

MAX_OPS = 400_000  # in one step


@dataclass(eq=False)
class Storage:
    """`tensor` is its latest value: a write in place makes another."""

    first: Tensor
    tensor: Tensor
    is_foreign: bool = False  # it was not made while a step was recorded


@dataclass(frozen=True)
class Context:
    layer: str = ""
    role: OpRole | None = None
    fold: Any = None  # the loop that is being run short


@dataclass(eq=False)
class Recording:
    ops: list[Op] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    earlier: list[Tensor] = field(default_factory=list)  # alive when it began
    freed: list[Tensor] = field(default_factory=list)
    found: dict[int, Storage | None] = field(default_factory=dict)  # the card's other blocks then, once they are read
    dropped: dict[Tensor, bool] = field(default_factory=dict)  # those that it freed, and if each came from the host
    folds: dict[Any, list[Op]] = field(default_factory=dict)
    bounded: dict[str, None] = field(default_factory=dict)
    found_bytes: int = 0
    level: int = 0
    peak: int = 0
    made: int = 0
    thread: int = field(default_factory=threading.get_ident)
    is_sequel: bool = False  # the ops that only prepare data are left out


class Journal:
    def __init__(self) -> None:
        super().__init__()
        self.context = Context()
        self.recording: Recording | None = None
        self.storages: dict[int, Storage] = {}
        self._nodes: dict[int, Context] = {}  # where each of autograd's nodes was made
        self._aliases: dict[int, Any] = {}
        self._numbers = count()
        self.ledger = Ledger()
        self.ledger.on_free = self._drop
        self.used: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by a recorded op

    @contextlib.contextmanager
    def __call__(self, **changes: Any) -> Iterator[None]:
        """Marks the ops that run inside, and their gradients."""
        outer, self.context = self.context, replace(self.context, **changes)
        try:
            yield
        finally:
            self.context = outer

    def note_kernel(
        self,
        kind: str,
        xs: Sequence[Any],
        ys: Sequence[Any],
        temporaries: Temporaries,
        attrs: dict[str, Any],
        is_noted: bool = True,
        spare: Any = None,
    ) -> None:
        for x in filter(faking.is_on_card, xs):
            self.ledger.note(x)  # it may have been made unwatched
        made = list(filter(faking.is_on_card, ys))[:: -1 if kind == "native_dropout" else 1]  # whose mask comes first
        self.ledger.note_kernel(made, temporaries, kind == COPY_TO_GPU, spare)
        if temporaries.nbytes:
            attrs = attrs | {"temporaries": temporaries.nbytes}
        if any(temporaries.optional):
            attrs = attrs | {"workspace": max(temporaries.optional)}
        if is_noted:
            self._note(kind, xs, ys, attrs)

    @contextlib.contextmanager
    def own_ledger(self) -> Iterator[Ledger]:
        """Around a trace that is no part of a program's run."""
        outer, self.ledger = self.ledger, Ledger()
        try:
            yield self.ledger
        finally:
            self.ledger = outer

    def _note_node(self) -> None:
        if self.recording is not None and internals.running_node_number() is None:
            self._nodes.setdefault(internals.next_node_number() - 1, self.context)

    def _note(self, kind: str, xs: Sequence[Any], ys: Sequence[Any], attrs: dict[str, Any]) -> None:
        """Records an op. A result in the storage of an operand is that operand, changed in place."""
        if (recording := self.recording) is None:
            return
        if len(recording.ops) > MAX_OPS:
            raise FloodmarkError(f"One step has over {MAX_OPS:,} ops. Try a shorter sequence, and scale the answer.")
        self._release(recording)
        self._note_node()
        inputs = [self._read(recording, x) for x in xs]
        if strided := tuple(at for at, x in enumerate(xs) if not x.is_contiguous()):
            attrs = attrs | {"strided": strided, "dense": tuple(at for at in strided if _is_dense(xs[at]))}
        op = self._add(recording, kind, inputs, attrs, (*xs, *ys))
        keys = list(map(self._key, xs))
        for key, y in {self._key(y): y for y in ys if isinstance(y, torch.Tensor)}.items():
            name = f"{op.name}:{len(op.outputs)}"
            if key in keys:
                storage = self.storages[key]
                op.plan.views = {**op.plan.views, len(op.outputs): keys.index(key)}
                storage.tensor = Tensor(name, storage.tensor.shape, storage.tensor.dtype)
            else:
                tensor = _tensor(name, y, y.untyped_storage().nbytes())
                tensor.device = devices.HOST if op.requested or kind == COPY_TO_HOST else None
                self.track(y, storage := Storage(tensor, tensor))
                recording.level, recording.made = recording.level + tensor.nbytes, recording.made + tensor.nbytes
                recording.peak = max(recording.peak, recording.level)
            op.outputs.append(storage.tensor)

    def _add(self, recording: Recording, kind: str, inputs: list[Tensor], attrs: dict[str, Any], used: Any) -> Op:
        node, at = internals.running_node_number(), self.context
        if node is not None and not at.layer:  # or else a checkpoint runs the layer again
            at = self._nodes.get(node, Context())
        phase: Phase = "update" if at.role == "optimizer" else "forward" if node is None else "backward"
        name = f"{at.layer}/{kind}_{next(self._numbers)}".lstrip("/")
        recording.ops.append(op := Op(name, kind, inputs, [], at.layer, phase, attrs, at.role))
        if (now := shown()) and now.card and now.is_used and not any(map(faking.is_on_card, used)):
            op.requested = devices.HOST
        if at.fold:
            recording.folds.setdefault(at.fold, []).append(op)
        return op

    def _read(self, recording: Recording, x: Any) -> Tensor:
        """Views are ops only where one is read in another shape."""
        if (storage := self.storage_of(x)) is None:
            tensor = Tensor(f"tensor_{next(self._numbers)}", tuple(x.shape), dtype_name(x.dtype), "scratch")
            tensor.category = "weights" if x.requires_grad and internals.base_of(x).is_leaf else "scratch"
            self.track(x, storage := Storage(tensor, tensor, is_foreign=True))
            recording.inputs.append(tensor)
            if (key := self._key(x)) in recording.found:
                recording.found[key] = storage
            self.used[id(x.untyped_storage())] = x.untyped_storage()
        if (storage.tensor.shape, storage.tensor.dtype) == (tuple(x.shape), dtype_name(x.dtype)):
            return storage.tensor
        view = self._add(recording, "view", [storage.tensor], {}, [x])
        view.outputs, view.plan.views = [Tensor(f"{view.name}:0", tuple(x.shape), dtype_name(x.dtype))], {0: 0}
        return view.outputs[0]

    def storage_of(self, x: object) -> Storage | None:
        return self.storages.get(self.key_of(x))

    def key_of(self, x: object) -> int:
        """Of its storage."""
        return self._key(sparse.in_parts([internals.shard_of(x)])[-1])

    def track(self, x: Any, storage: Storage) -> None:
        self.storages[key := id(x.untyped_storage())] = storage
        weakref.finalize(x.untyped_storage(), self._free, key, storage).atexit = False

    def alias(self, x: torch.Tensor, original: torch.Tensor) -> None:
        """`x` counts as a view of `original`, though it has a storage of its own."""
        assert self.recording is not None
        self._read(self.recording, original)
        self._aliases[key := id(x.untyped_storage())] = original.untyped_storage()
        weakref.finalize(x.untyped_storage(), self._aliases.pop, key).atexit = False

    def _key(self, x: Any) -> int:
        key = id(x.untyped_storage())
        while key in self._aliases:
            key = id(self._aliases[key])
        return key

    def _free(self, key: int, storage: Storage) -> None:
        if self.storages.get(key) is storage:
            del self.storages[key]
            if self.recording is not None and not storage.is_foreign:
                self.recording.freed.append(storage.tensor)
                self.recording.level -= storage.first.nbytes * storage.first.count

    def note_resize(self, storage: Any) -> None:
        """FSDP frees a layer's gathered weights, and takes their room again, while its tensors stay."""
        if (key := id(storage)) in self.ledger.blocks:
            storage.last_block = self.ledger.blocks[key]
            self.ledger.free(key)
            if key in self.storages:
                self._free(key, self.storages[key])
        if (block := getattr(storage, "last_block", None)) and storage.nbytes():
            dtype = getattr(torch, block.dtype)
            x = internals.new_fake((dtype, (storage.nbytes() // dtype.itemsize,), (1,), 0), faking.CARD, storage)
            self.note_kernel("resize_", [], [x], NONE, {})
            if made := self.storage_of(x):
                made.first.category = "weights"

    def _drop(self, key: int, block: Block) -> None:
        if (recording := self.recording) and key in recording.found:
            storage = recording.found.pop(key)
            first = storage.first if storage else block.tensor(f"tensor_{next(self._numbers)}")
            if first.nbytes != block.size:  # a part of it was read
                whole = block.tensor("")
                first.shape, first.dtype, first.nbytes = whole.shape, whole.dtype, whole.nbytes
            recording.dropped[first] = block.is_sent
            recording.freed.append(storage.tensor if storage else first)

    def _release(self, recording: Recording) -> None:
        freed, recording.freed = recording.freed, []
        if freed:
            last = recording.ops[-1]
            recording.ops.append(Op(f"release_{next(self._numbers)}", RELEASE, freed, [], last.layer, last.phase))

    def held(self) -> list[Storage]:
        """What recorded ops have made, and is still alive."""
        return [storage for storage in list(self.storages.values()) if not storage.is_foreign]

    def begin(self) -> Recording:
        self.storages = {key: storage for key, storage in list(self.storages.items()) if not storage.is_foreign}
        earlier = []
        for storage in self.held():
            storage.tensor = storage.first
            earlier.append(storage.first)
        size = sum(x.nbytes * x.count for x in earlier)
        self.recording = Recording(
            [Op("earlier results", UNTYPED, [], earlier)], earlier=earlier, level=size, peak=size
        )
        found = {key: block.size for key, block in list(self.ledger.blocks.items()) if key not in self.storages}
        self.recording.found, self.recording.found_bytes = dict.fromkeys(found), sum(found.values())
        return self.recording

    def end(self) -> tuple[Recording, Graph]:
        recording, self.recording = self.recording, None
        assert recording is not None
        outputs = [storage.tensor for storage in self.held()]
        self._release(recording)
        for op in recording.ops[1:]:
            for y in op.outputs:  # for the steps that find it alive
                y.layer, y.category = op.layer, "gradients" if op.phase == "backward" else y.category
        recording.ops[0].outputs = [*recording.earlier, *recording.dropped]
        return recording, Graph(recording.ops, [x for x in recording.inputs if x not in recording.dropped], outputs)


def _tensor(name: str, x: Any, size: int) -> Tensor:
    tensor = Tensor(name, tuple(x.shape), dtype_name(x.dtype))
    return tensor if tensor.nbytes == size else Tensor(name, (size // x.element_size(),), tensor.dtype)


def _is_dense(x: Any) -> bool:
    """Whether some order of its dimensions is contiguous."""
    step = 1
    for stride, size in sorted((stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1):
        if stride != step:
            return False
        step *= size
    return True
