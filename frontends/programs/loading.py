"""Readies a process to run a program dry: the worker, or a child of the program."""

import gc
import os
from typing import TYPE_CHECKING

from floodmark.frontends.keras.environment import load_keras
from floodmark.frontends.pretending import before_pretending
from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.programs.messages import Job

if TYPE_CHECKING:
    from floodmark.frontends.programs.program import Program


def load_program(job: Job, scratch: Scratch) -> "Program":
    """Imports the job's backend, and makes it run dry."""
    if job.settings.backend == "jax":  # as many devices as there would be cards, for keras.distribution
        os.environ["JAX_NUM_CPU_DEVICES"] = str(job.settings.gpus or 1)
    load_keras(job.settings.backend)
    from floodmark.frontends.programs.program import Program

    gc.freeze()  # the libraries' objects need not be looked through again
    program = Program(job, scratch)
    before_pretending.set(program.dry_run.begin)
    return program
