"""The library's calls."""

from typing import Unpack

from floodmark.advice.advice import Advice, advise_on
from floodmark.analysis import run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.diagnosis.diagnosis import Diagnosis, diagnose_failure
from floodmark.frontends.oom_log import read_log
from floodmark.model import Model, prepare, required
from floodmark.options import Options, listing
from floodmark.report.report import Report, report_on
from floodmark.solution import Solution, solve_for


def load(model: object, **options: Unpack[Options]) -> Model:
    """Read a model once, to analyse it at several sizes or on several devices."""
    source, _, options = prepare(model, options)
    return Model(required(source), options, model._given if isinstance(model, Model) else model)


def analyze(model: object = None, **options: Unpack[Options]) -> Report:
    """The peak memory of one step, and what is alive then.

    `model` is a Keras model, a function that builds one, an onnx.ModelProto, a torch.nn.Module, a jitted JAX
    function, a networkx graph, a path, or the result of `load`. With `dataset`, it may be left out.
    """
    source, settings, options = prepare(model, options)
    by = listing(options)
    return report_on(run(source if settings.dataset else required(source), settings), by)


def solve(model: object, for_: str = "batch", **options: Unpack[Options]) -> Solution:
    """The largest batch, or value of a dimension or builder argument, that fits; for "device", the smallest card."""
    target = str(options.pop("for", for_))  # type: ignore[typeddict-item]  # the option's own name is a keyword
    source, settings, options = prepare(model, options)
    return solve_for(target.strip(), required(source), settings, listing(options))


def advise(model: object = None, **options: Unpack[Options]) -> Advice:
    """Changes that save memory, best first. Each was analysed in turn, and comes with its cost and code."""
    source, settings, options = prepare(model, options)
    return advise_on(source if settings.dataset else required(source), settings, listing(options))


def diagnose(model: object = None, *, log: object, **options: Unpack[Options]) -> Diagnosis:
    """What an out-of-memory error means. `log` is a path, the error's text, or the exception.

    With the model, it also finds the tensor that failed, and what had filled the memory.
    """
    if isinstance(model, str) and model == log == "-":
        raise FloodmarkError("The model and the log cannot both come from standard input. Put one in a file.")
    failure = read_log(log)
    if failure.kind == "torch" and model is not None and not options.get("backend"):
        options["backend"] = "torch"
    source, settings, options = prepare(model, options)
    return diagnose_failure(failure, source, settings, cpu_chosen=bool(options.get("device")) and not settings.card)
