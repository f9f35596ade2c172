"""Triton. A kernel allocates nothing: it is an op that reads the tensors which it is given, and is not launched."""

from functools import partial
from typing import Any

import torch

from floodmark.frontends.backends.torch.card.temporaries import NONE
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.tracing.patching import Original, when_imported


def watch(calls: Calls) -> None:
    when_imported("triton.runtime.jit", "JITFunction.run", partial(_launch, calls))
    when_imported("triton.runtime.autotuner", "Autotuner.run", partial(_launch, calls))


def _launch(calls: Calls, original: Original, kernel: Any, /, *arguments: object, **options: object) -> None:
    watch, tensors = calls.follower.recorder, [x for x in (*arguments, *options.values()) if torch.is_tensor(x)]
    for x in tensors:  # it may have written to any
        watch.mark(x)
    watch.note_kernel("triton_kernel", tensors, [], NONE, {})
