"""What stays throughout a step: the weights of all models that are alive, their optimizers' state, and the data."""

import gc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch

from floodmark.analyzer.graph.ops import Category, Shape, Tensor
from floodmark.analyzer.hardware.devices import GPU
from floodmark.frontends.backends.torch import internals
from floodmark.frontends.backends.torch.recorder import Recorder
from floodmark.frontends.backends.torch.step import by_storage
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.tracing.specs import dtype_name

# Libraries add to these. For a module: the tensors that it keeps beside its parameters, such as their scales.
BESIDE: list[Callable[[Any], dict[str, Any]]] = []
# For a parameter that is packed or cut: how many weights it stands for. 0 for any other.
COUNTS: list[Callable[[Any], int]] = []


def all_residents(
    watch: Recorder, roots: list[Any], of_keras: list[tuple[Any, Tensor]], batch: Shape
) -> tuple[dict[int, Tensor], int]:
    """By their storages, and the number of parameters."""
    alive = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module | torch.optim.Optimizer)]
    plain = (x for x in (*roots, *alive) if isinstance(x, torch.nn.Module))
    modules = _outermost(x for x in plain if not (is_instance(x, "keras:Layer") or type(x) is torch.nn.ParameterDict))
    optimizers = [x for x in alive if isinstance(x, torch.optim.Optimizer) and "state" in vars(x)]
    residents = by_storage(watch, [*of_keras, *residents_of(modules, optimizers)])
    for key, block in list(watch.ledger.blocks.items()):
        if key not in residents and ((storage := watch.storages.get(key)) is None or storage.is_foreign):
            is_fed = block.is_sent and storage is not None and block.shape[:1] == batch
            tensor = block.tensor(f"data {len(residents)}")
            residents[key] = replace(tensor, category=block.category or "inputs", device=None if is_fed else GPU)
    own = {id(x) for module in modules for x in module.parameters()}
    return residents, weight_count_of(modules) + sum(
        prod(tensor.shape) for x, tensor in of_keras if tensor.category == "weights" and id(x) not in own
    )


def _outermost(modules: Iterable[Any]) -> list[Any]:
    """Without those that are inside an earlier one."""
    found, seen = [], set[Any]()
    for module in modules:
        if id(module) not in seen and "_modules" in vars(module):
            found.append(module)
            seen.update(map(id, module.modules()))
    return found


def weight_count_of(modules: list[Any]) -> int:
    """Tied weights count once."""
    weights = {id(x): x for module in modules for x in module.parameters() if not torch.nn.parameter.is_lazy(x)}
    return sum(next(filter(None, (count(x) for count in COUNTS)), x.numel()) for x in weights.values())


def residents_of(modules: list[Any], optimizers: list[Any]) -> Iterator[tuple[Any, Tensor]]:
    names: dict[int, str] = {}
    for root in modules:
        more = ((f"{path}.{name}", x) for path, part in root.named_modules() for name, x in _beside(part))
        for name, x in (*root.named_parameters(), *root.named_buffers(), *more):
            if not x.is_meta:
                names.setdefault(id(x), name)
                yield _resident(name, x, "weights", name)
    for optimizer in optimizers:
        for weight, state in optimizer.state.items():
            name = names.get(id(weight), "")
            for slot, x in state.items():
                if torch.is_tensor(x):
                    yield _resident(f"{name}/{slot}", x, "optimizer_state", name)


def _beside(module: Any) -> Iterator[tuple[str, Any]]:
    return ((name, x) for find in BESIDE for name, x in find(module).items() if torch.is_tensor(x))


def _resident(name: str, x: Any, category: Category, weight: str) -> tuple[Any, Tensor]:
    return (own := internals.shard_of(x)), tensor_of(name, own, category, weight.rpartition(".")[0])


def tensor_of(name: str, x: Any, category: Category, layer: str = "") -> Tensor:
    return Tensor(name, tuple(x.shape), dtype_name(x.dtype), category, layer)
