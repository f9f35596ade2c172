"""Watches each operator that PyTorch runs: it finds the device and the kernel, has it run, and has it noted."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from floodmark.analyzer.graph.placement import COPY_TO_GPU, COPY_TO_HOST
from floodmark.frontends.backends.torch import faking, internals, running, sparse
from floodmark.frontends.backends.torch.card import values
from floodmark.frontends.backends.torch.card.shown import placed, shown, shown_card
from floodmark.frontends.backends.torch.card.temporaries import NONE, temporaries_of
from floodmark.frontends.backends.torch.faking import CARD, HOST
from floodmark.frontends.backends.torch.journal import Journal
from floodmark.frontends.backends.torch.kernels import IN_PYTHON, kernel_of
from floodmark.frontends.backends.torch.recalling import recalled
from floodmark.frontends.backends.torch.running import Call, Manner
from floodmark.frontends.tracing.user_code import caller

_OPTIONS = ("groups", "transposed")
_ACCUMULATE = "add", "scatter_add", "scatter", "index_add", "index_put"
PRODUCTS = frozenset("mm addmm bmm baddbmm addbmm mv addmv dot _addmm_activation _int_mm _scaled_mm".split())
_HEAVY = frozenset((*PRODUCTS, "convolution", "_cdist_forward", "_euclidean_dist"))
_FINDS_OVERFLOWS = "_amp_foreach_non_finite_check_and_unscale_"  # it is taken to find none, so that the update runs
_threads = threading.local()


class Recorder(Journal, internals.DispatchMode):
    def __init__(self, is_dry: Callable[[], bool]) -> None:
        super().__init__()
        self.is_dry = is_dry  # while dry, nothing large is made for real
        self._site: tuple[int, int] | None = None  # the frame and instruction that called the last op, if a product
        self.before_gradients: Callable[[list[Any]], None] = lambda xs: None  # given the operands of such an op
        self.before_heavy_op: Callable[[list[Any]], None] = lambda xs: None  # of one on the card
        self.from_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # real storages

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is faking.ASK_DEVICE and faking.is_on_card(arguments[0]):
            return CARD
        if internals.is_faking():  # a library works out shapes
            return operator(*arguments, **keywords or {})
        if any(map(internals.is_wrapper, types)):
            return NotImplemented  # its own code then runs operators on the tensors inside it
        keywords = self._placed(keywords or {})
        xs = running.tensors_in((*arguments, *keywords.values()))
        asked, is_faked = keywords.get("device"), any(map(faking.is_fake, xs))
        if (
            xs
            and not is_faked
            and asked in (None, HOST)
            and operator.namespace != "c10d"
            and self._only_prepares_data(xs)
        ):
            return operator(*arguments, **keywords)
        if self.recording and self.recording.thread != threading.get_ident() and not (is_faked or asked == CARD):
            return operator(*arguments, **keywords)  # another thread prepares data
        is_meta = str(asked) == "meta" or (asked is None and any(x.is_meta for x in xs if not faking.is_fake(x)))
        self._note_node()
        name, has_sparse = operator.overloadpacket.__name__, any(map(sparse.is_sparse, xs))
        if has_sparse and (part := sparse.answer(name, xs[0])) is not None:
            return part
        if operator.namespace in ("prim", "profiler") or is_meta:
            return operator(*arguments, **keywords)
        is_on_card = any(map(faking.is_on_card, xs))
        if (kernel := kernel_of(operator, is_faked, is_on_card)) and not any(x.is_nested for x in xs):
            with self:
                results = kernel(*arguments, **keywords)
            for y in running.tensors_in([results]) if operator.namespace in IN_PYTHON else ():
                self.mark(y)  # native code would have filled it
            return results
        if operator.is_view and not has_sparse:
            return recalled(operator, arguments, keywords, None, partial(operator, *arguments, **keywords))
        places, names = internals.writes(operator), internals.argument_names(operator)
        places = places[:1] if name == _FINDS_OVERFLOWS else places
        changed = [arguments[at] if at < len(arguments) else keywords.get(names[at]) for at in places]
        is_between = self.recording is None or self.recording.is_sequel
        if is_between and not changed and torch.is_grad_enabled() and any(x.requires_grad for x in xs):
            self.before_gradients(xs)
        elif is_between and is_on_card and name in _HEAVY:
            self.before_heavy_op(xs)
        written = running.tensors_in(changed)
        device = faking.device_of(written[0]) if written else asked or (CARD if is_on_card else HOST)
        return self._call(Call(operator, name, arguments, keywords, xs, written, device, any(map(self.is_result, xs))))

    def _only_prepares_data(self, xs: list[Any]) -> bool:
        """A loader may run millions of such ops."""
        is_unrecorded = self.recording is None or (self.recording.is_sequel and not self.context.role)
        return is_unrecorded and not any(map(self.is_result, xs)) and not self._is_dry()

    def _is_dry(self) -> bool:
        return internals.running_node_number() is not None or self.is_dry()

    def _placed(self, keywords: dict[str, Any]) -> dict[str, Any]:
        if "device" not in keywords:
            return keywords
        device, now = placed(keywords["device"]), shown()
        if now and now.card and not now.is_used and self.context.layer and str(device) == "cpu":
            device = CARD  # a model for the CPU, which is sized as if it had been moved
        return keywords | {"device": device} | ({"pin_memory": False} if keywords.get("pin_memory") else {})

    def _call(self, call: Call) -> Any:
        recording, xs, is_backward = self.recording, call.operands, internals.running_node_number() is not None
        truth, bounded = self.context.role == "optimizer", recording.bounded if recording else {}
        results = running.run(call, Manner(self._is_dry(), bool(recording), truth, bounded))
        if call.written and isinstance(results, torch.Tensor):
            results = call.written[0]
        settled = running.settled(call, results, self.is_result) if call.reads_result else None
        results = results if settled is None else settled
        if sparse.is_sparse(results) and faking.is_fake(results):
            sparse.give_parts(call.name, xs, results)
        ys = [*call.written, *running.tensors_in([results])]
        if call.reads_result and settled is None and not call.name.endswith(running.TAKE_ONLY_A_SHAPE):
            for y in ys:
                self.mark(y)
        kind, attrs, temporaries, spare = call.name, _attributes(call), NONE, self._spare_operand(call, is_backward)
        if call.uses_card:
            kind, attrs = _crossing(call, attrs)
            temporaries = temporaries_of(call.name, ys, lambda: call.named) if call.device == CARD else NONE
        if call.device == CARD and call.name in PRODUCTS and (card := shown_card()):
            temporaries = temporaries._replace(lasting=self.ledger.new_workspace(is_backward, card))
        if spare is not None:
            attrs["overwrites"] = True
        is_noted = bool(recording and (call.reads_result or not recording.is_sequel or self.context.role))
        self.note_kernel(kind, sparse.in_parts(xs), sparse.in_parts(ys), temporaries, attrs, is_noted, spare)
        return results

    def _spare_operand(self, call: Call, is_backward: bool) -> Any:
        """PyTorch's C++ writes into an operand that it alone holds, except while it is watched, as here."""
        site, last, self._site = None, self._site, self._site if call.name == "_unsafe_view" else None
        if call.name in PRODUCTS or (last and call.name == "add"):
            site = id(frame := caller()), frame.f_lasti
            self._site = site if call.name in PRODUCTS and frame.f_code.co_name != internals.RUNS_BACKWARD else None
        adds_bias = call.name == "add" and last is not None and site == last
        is_spare = adds_bias or (is_backward and call.name in _ACCUMULATE and not torch.is_grad_enabled())
        return call.operands[0] if is_spare and call.operands[0].layout == torch.strided else None

    def is_result(self, x: object) -> bool:
        """Whether only a real run knows its values. A small model really runs, but has learnt nothing."""
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
            return isinstance(x, torch.Tensor) and faking.is_fake(x)
        return not values.are_known(x) or x.requires_grad or id(x.untyped_storage()) in self.from_weights

    def mark(self, x: object) -> None:
        if faking.is_fake(x):
            values.forget(x)
        elif isinstance(x, torch.Tensor) and x.layout == torch.strided:
            self.from_weights[id(x.untyped_storage())] = x.untyped_storage()


@contextlib.contextmanager
def shared(watch: Recorder) -> Iterator[None]:
    """Puts another thread's in place for this one."""
    with watch as _threads.recorder:
        yield


@contextlib.contextmanager
def recorder(is_dry: Callable[[], bool] = lambda: True) -> Iterator[Recorder]:
    """This thread's, which is put in place if it has none."""
    if outer := current():
        was_dry, outer.is_dry = outer.is_dry, is_dry
        try:
            yield outer
        finally:
            outer.is_dry = was_dry
        return
    with Recorder(is_dry) as _threads.recorder:
        try:
            yield _threads.recorder
        finally:
            _threads.recorder = None


def current() -> Recorder | None:
    return getattr(_threads, "recorder", None)


def _attributes(call: Call) -> dict[str, Any]:
    attrs = {key: x for key, x in call.named.items() if key in _OPTIONS}
    if torch.Tag.pointwise in call.operator.tags and len({x.dtype for x in call.operands if x.ndim}) > 1:
        attrs["promotes"] = True
    return attrs


def _crossing(call: Call, attrs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The type and attributes of an op on the card, which may read or write the host's memory."""
    is_copy = call.name in ("_to_copy", "copy_")
    on_host = tuple(at for at, x in enumerate(call.operands) if not faking.is_on_card(x) and (is_copy or not x.ndim))
    attrs = attrs | ({"host_inputs": on_host} if on_host else {})
    if call.device == HOST:
        return COPY_TO_HOST, attrs
    return COPY_TO_GPU if is_copy and on_host else call.name, attrs
