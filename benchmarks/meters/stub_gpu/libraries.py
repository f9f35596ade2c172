"""Lets the libraries that are built on PyTorch run on the stub GPU, which can neither compile nor talk to a peer."""

import os
from typing import Any

import torch
import wrapt


def prepare(ranks: int) -> None:
    os.environ["USE_HUB_KERNELS"] = "0"
    wrapt.register_post_import_hook(lambda jit: setattr(jit.JITFunction, "run", _nothing), "triton.runtime.jit")
    if ranks > 1:
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
        from torch.testing._internal.distributed.fake_pg import FakeStore

        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", TORCHELASTIC_RUN_ID="stub")
        join = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda *_, **__: join(
            "fake", rank=0, world_size=ranks, store=FakeStore()
        )
        torch.nn.parallel.distributed._verify_param_shape_across_processes = _nothing
        replicate = torch.nn.parallel.DistributedDataParallel.__init__

        def without_sums(model: Any, *arguments: Any, **options: Any) -> None:
            replicate(model, *arguments, **options)
            model.register_comm_hook(None, noop_hook)  # the fake group's sum gives no result

        torch.nn.parallel.DistributedDataParallel.__init__ = without_sums


def _nothing(*_: Any, **__: Any) -> None:
    pass
