"""bitsandbytes. Its kernels for CUDA allocate in Python, so they run as they are, without their native calls."""

from functools import partial
from math import prod
from types import ModuleType
from typing import Any

import torch
import wrapt

from floodmark.frontends.backends.torch import internals, kernels, residents
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.tracing.patching import Original, do_nothing, when_imported


class _Native:
    compiled_with_cuda = True

    def __getattr__(self, name: str) -> Any:
        return lambda *_: 0


def watch(calls: Calls) -> None:
    wrapt.register_post_import_hook(partial(_loaded, calls), "bitsandbytes.cextension")
    when_imported("bitsandbytes.functional", "get_paged", partial(_paged, calls))
    when_imported("bitsandbytes.functional", "fill", do_nothing)


def _loaded(calls: Calls, module: ModuleType) -> None:
    residents.BESIDE.append(_scales)
    residents.COUNTS.append(lambda x: prod(state.shape) if (state := getattr(x, "quant_state", None)) else 0)
    if torch.cuda.is_available():
        vars(module)["lib"] = _Native()
        setattr(*internals.RAW_STREAM, lambda _: 0)
        kernels.IN_PYTHON.add("bitsandbytes")


def _scales(module: Any) -> dict[str, Any]:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    state, found = getattr(weight, "quant_state", None), dict[str, Any]()
    for prefix, each in (("", state), ("nested_", getattr(state, "state2", None))):
        found |= {prefix + name: getattr(each, name, None) for name in ("absmax", "code", "offset")}
    return found | {"SCB": getattr(weight, "SCB", None), "state.SCB": getattr(vars(module).get("state"), "SCB", None)}


def _paged(calls: Calls, original: Original, *shape: int, dtype: Any = torch.float32, device: Any = "cuda") -> Any:
    calls.follower.stages.assume(
        "A paged optimizer's state counts on the card. Short of room, the driver moves it out."
    )
    return torch.empty(shape, dtype=dtype, device=device)
