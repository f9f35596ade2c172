"""torch.distributed. The program runs as rank 0 of a group in which all ranks are alike, and nothing is sent."""

import os
import re
from functools import partial
from types import ModuleType
from typing import Any

import torch
import wrapt

from floodmark.frontends.backends.torch import internals, kernels, residents
from floodmark.frontends.backends.torch.libraries.calls import Calls, by_name
from floodmark.frontends.tracing.patching import Original, do_nothing, when_imported

_C10D = "torch.distributed.distributed_c10d"
_NEEDS_A_RANK = re.compile(r"""environ\[['"](LOCAL_RANK|RANK|WORLD_SIZE)""")
_TESTS_FOR_A_RANK = re.compile(r"""(get|getenv)\(['"](LOCAL_RANK|RANK|WORLD_SIZE)|(RANK|WORLD_SIZE)['"] (not )?in """)


def watch(calls: Calls) -> None:
    follower = calls.follower
    gpus = follower.asked("gpus") if re.search("distributed|RANK", follower.code) else follower.settings.spread.gpus
    if (gpus or 1) > 1 or (_NEEDS_A_RANK.search(follower.code) and not _TESTS_FOR_A_RANK.search(follower.code)):
        _as_under_torchrun(gpus or 1)
    if not torch.distributed.is_available():
        return
    names = ["nccl"]  # of the backend, as the program has it
    for module in (_C10D, "torch.distributed"):
        when_imported(module, "init_process_group", partial(_join, calls, names))
        when_imported(module, "new_group", _new_group)
        when_imported(module, "get_backend", lambda *_, **__: names[0])
        when_imported(module, "is_nccl_available", lambda _: True)
        when_imported(module, "monitored_barrier", do_nothing)
    if "init_process_group" in follower.code:
        when_imported("torch.multiprocessing", "spawn", lambda _, fn, args=(), *others, **options: fn(0, *args))
    for name in ("__init__", "_pre_forward"):
        when_imported("torch.nn.parallel.distributed", f"DistributedDataParallel.{name}", partial(_with_buckets, calls))
    when_imported("torch.nn.parallel.distributed", "_verify_param_shape_across_processes", do_nothing)
    wrapt.register_post_import_hook(_watch_shards, "torch.distributed.tensor")
    kernels.OF_LIBRARIES["c10d"] = _collective
    when_imported("torch.distributed.fsdp._flat_param", "FlatParamHandle.__init__", _flatten)
    residents.COUNTS.append(lambda x: getattr(x, "whole_count", 0))
    # These would gather what only the other ranks have.
    no_state: dict[str, object] = {"state": {}, "param_groups": []}
    when_imported(
        "torch.distributed.fsdp", "FullyShardedDataParallel._optim_state_dict_impl", lambda *_, **__: no_state
    )
    for name in ("save", "load"):
        when_imported("torch.distributed.checkpoint", name, do_nothing)


def _as_under_torchrun(ranks: int) -> None:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"), TORCHELASTIC_RUN_ID="floodmark")
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")


def _join(calls: Calls, names: list[str], original: Original, /, *arguments: object, **options: object) -> None:
    follower, given = calls.follower, by_name(original, *arguments, **options).arguments
    asked = follower.asked("gpus")
    follower.ranks = ranks = max(given.get("world_size") or 0, 0) or asked or 1
    names[0] = given.get("backend") or names[0]
    _as_under_torchrun(ranks)
    original("fake", rank=0, world_size=ranks, store=internals.fake_store())
    follower.stages.assume(
        f"The program runs as rank 0 of {ranks:,}, which are taken to be alike{' (see --gpus)' * (not asked)}."
    )


def _new_group(original: Original, /, *arguments: object, **options: object) -> object:
    return original(by_name(original, *arguments, **options).arguments.get("ranks"))


def _collective(operator: Any, *arguments: Any, **keywords: Any) -> object:
    """What the other ranks send is what this one does."""
    name = operator.overloadpacket.__name__
    with torch.no_grad():
        if "gather" in name or "alltoall" in name:
            outputs, inputs = (internals.leaves(x) for x in arguments[:2])
            for at, y in enumerate(outputs):
                if (x := inputs[at % len(inputs)]).numel() and x.untyped_storage() is not y.untyped_storage():
                    y.view(-1, x.numel()).copy_(x.reshape(1, -1))
    return internals.finished(operator, arguments[0])


def _with_buckets(calls: Calls, original: Original, /, *arguments: object, **options: object) -> object:
    """What it leaves on the card are its buckets, which it makes again after the first step."""
    watch = calls.follower.recorder
    start, result = len(watch.ledger.events), original(*arguments, **options)
    for key, block in list(watch.ledger.blocks.items()):
        if block.position >= start and not block.is_sent:
            block.category = "gradients"
            if key in watch.storages:
                watch.storages[key].first.category = "gradients"
    return result


def _flatten(original: Original, handle: Any, params: list[Any], /, *others: object, **options: object) -> None:
    """A module shows either the flat parameter or its parts, and each is then cut."""
    for x in params:
        x.whole_count = x.numel()
    original(handle, params, *others, **options)
    handle.flat_param.whole_count = sum(x.whole_count for x in set(params))


def _watch_shards(module: ModuleType) -> None:
    """A DTensor lies where its shard does."""
    for name in ("device", "is_cuda", "is_meta"):
        setattr(module.DTensor, name, property(partial(lambda name, x: getattr(internals.shard_of(x), name), name)))
