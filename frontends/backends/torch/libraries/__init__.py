"""What is known of the libraries that are built on PyTorch. Each is hooked only if the program imports it."""

import os
from functools import partial

from floodmark.frontends.backends.torch.follower import Steps
from floodmark.frontends.backends.torch.libraries import (
    accelerate,
    bitsandbytes,
    diffusers,
    distributed,
    hub,
    lightning,
    peft,
    triton,
    trl,
)
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.backends.torch.libraries.transformers import by_name, generation, kernels, trainer, weights
from floodmark.frontends.programs.helper import Helper
from floodmark.frontends.tracing.arguments import ALLOCATOR

_OF_MODELS = hub, weights, kernels, generation, diffusers, peft, bitsandbytes, triton
_OF_TRAINING = distributed, accelerate, trainer, trl, lightning


def watch(follower: Steps, helper: Helper) -> None:
    calls = Calls(follower, helper.loops, helper.sizes)
    if settings := calls.edited().get(ALLOCATOR):
        os.environ[ALLOCATOR] = str(settings)
    for library in (*_OF_MODELS, *_OF_TRAINING):
        library.watch(calls)
    helper.run_by_name = partial(by_name.run, calls)
