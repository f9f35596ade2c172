"""What a run of a program has found: its outline, and the step of each stage."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace

from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.memory.host import total_bytes
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.frameworks.versions import process_bytes
from floodmark.frontends.keras.source import facts_read
from floodmark.frontends.programs.code.knobs import batch_knobs
from floodmark.frontends.programs.messages import Outline, Seen
from floodmark.frontends.programs.pipelines import add_pipelines
from floodmark.frontends.programs.program import Program
from floodmark.frontends.programs.resident import GRAIN
from floodmark.frontends.programs.stages import Recorded
from floodmark.frontends.programs.values.arrays import LEDGER

_ISOLATED_BY = {
    "landlock": ["The program ran without namespaces: Python's writes were redirected, and all others denied."],
    "python": ["The program ran without the kernel's isolation: only Python's and the usual writes were redirected."],
}


def outline_of(program: Program, recorded: list[Recorded]) -> Outline:
    job, stages, failure, constants = program.job, program.stages, program.failure, program.helper.sizes.found
    trees = [tree for each in program.code.trees.values() for tree in each]
    batches = {x.stage.batch for x in recorded if x.stage.is_by_hand}
    is_cut_short = bool(failure and not failure.is_harmless)
    notes = program.absences.summary(), *program.helper.old_keras.sentences()
    return Outline(
        [Seen(x.stage, x.identity, x.sizes) for x in recorded],
        "keras" if "keras" in sys.modules else program.follower.backend.name,
        gaps=[*[failure.gap(job.path.name)] * is_cut_short, *job.gaps, *stages.gaps]
        if failure
        else [*job.gaps, *stages.gaps],
        warnings=list(_warnings(program)),
        assumptions=[*filter(None, notes), *stages.assumptions, *_ISOLATED_BY.get(program.scratch.level, ())],
        has_failed=is_cut_short,
        has_absences=bool(program.absences.causes),
        turns=program.helper.decisions.other_sides(),
        constants=constants | program.absences.given,
        knobs={batch: batch_knobs(trees, constants, batch) for batch in batches},
        card_facts=facts_read(job.settings.card),
        options_read=frozenset(program.follower.options_read),
    )


def _warnings(program: Program) -> Iterator[str]:
    name, backend = program.job.path.name, program.job.settings.backend
    if program.failure and program.failure.is_harmless:
        yield f"{name} was ended{program.failure}. Nothing from there on can run a step."
    yield from program.stages.warnings.values()
    if "keras" in sys.modules and (asked := os.environ.get("KERAS_BACKEND")) != backend:
        yield f"{name} asks for Keras's {asked} backend. These figures are for {backend}."


def step_of(program: Program, recorded: Recorded, settings: Settings) -> Step:
    """With all that the program holds beside it."""
    step = recorded.step(settings)
    # A pile is stacked, since a compiler takes each argument for one buffer.
    step.graph.inputs += (replace(x, shape=(*[x.count] * (x.count > 1), *x.shape), count=1) for x in recorded.held)
    step.host.kept_arrays = tuple(recorded.arrays)
    add_pipelines(step, recorded.feedings)
    others = max(recorded.own_bytes - total_bytes(step.host.dataset), 0) // GRAIN * GRAIN
    step.host.process_bytes = process_bytes(program.follower.backend) + others
    is_elsewhere = LEDGER.most_after in {x.identity for x in program.stages.all()} - {recorded.identity}
    results = 0 if is_elsewhere else total_bytes(LEDGER.most)
    step.host.loading_bytes = max((program.stages.resident.loading or 0) - others, results)
    if others:
        step.assumptions.append(f"The program's other data and imports took {format_bytes(others)} of RAM here.")
    if results > max(total_bytes([*recorded.arrays, *step.host.results]), GRAIN):
        largest = max(LEDGER.most, key=lambda x: x.nbytes * x.count)
        step.assumptions.append(
            f"Between its steps the program holds up to {format_bytes(results)} of results in RAM, "
            f"such as {largest.name}."
        )
    return step
