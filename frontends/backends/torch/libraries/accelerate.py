"""Accelerate, under a loop of the program's own."""

from functools import partial
from typing import Any

from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.tracing.patching import Original, do_nothing, when_imported

_AS_THE_LAST = (
    "Under Accelerator.accumulate, each batch counts as the last of its update: it finds gradients, and steps."
)


def watch(calls: Calls) -> None:
    when_imported("accelerate", "PartialState.__init__", partial(_started, calls))
    when_imported("accelerate.accelerator", "Accelerator._do_sync", partial(_accumulate, calls))
    when_imported("accelerate.optimizer", "AcceleratedOptimizer.zero_grad", _zero_grad)
    for name in ("save_state", "load_state", "save_model"):
        when_imported("accelerate.accelerator", f"Accelerator.{name}", do_nothing)


def _started(calls: Calls, original: Original, /, *arguments: object, **options: object) -> None:
    calls.follower.asked("gpus")  # with several, it is one rank
    original(*arguments, **options)


def _accumulate(calls: Calls, original: Original, accelerator: Any) -> None:
    """The library counts the batches where no rehearsal of the loop sees it, so all are made alike."""
    accelerator.sync_gradients = True
    if accelerator.gradient_accumulation_steps > 1:
        calls.follower.stages.assume(_AS_THE_LAST)
        accelerator.gradient_state.keeps_gradients = True


def _zero_grad(original: Original, optimizer: Any, /, *arguments: object, **options: object) -> None:
    state = optimizer.gradient_state
    if state.end_of_dataloader or not getattr(state, "keeps_gradients", False):
        original(optimizer, *arguments, **options)
