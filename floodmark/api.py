"""The library's calls."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, Unpack

from floodmark import cache
from floodmark.advice.advice import Advice, advise_on
from floodmark.analysis import run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.comparison import Comparison, parse_growth, saved_report
from floodmark.diagnosis.diagnosis import Diagnosis, diagnose_failure
from floodmark.frontends.files import text
from floodmark.frontends.frameworks.backend import all_backends
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.logs.reading import parse_log, text_of_log
from floodmark.frontends.pasted.blocks import has_keras_code
from floodmark.frontends.source import Source
from floodmark.model import Model, prepare, required
from floodmark.options import Listing, Options, arguments, listing, merged, settings_from
from floodmark.report.record import Json
from floodmark.report.report import Report, report_on
from floodmark.solution import Solution, solve_for

_Result = TypeVar("_Result", Report, Solution, Advice)


def load(model: object, **options: Unpack[Options]) -> Model:
    """Read a model once, to analyse it at several sizes or on several devices."""
    source, _, options = prepare(model, options)
    return Model(required(source), options)


def analyze(model: object = None, **options: Unpack[Options]) -> Report:
    """The peak memory of one step, and what is alive then.

    `model` is a Keras model, a function that builds one, an onnx.ModelProto, a torch.nn.Module, a jitted JAX
    function, a networkx graph, a path, or the result of `load`. With `dataset`, it may be left out.
    """

    def answer(source: Source | None, settings: Settings, by: Listing) -> Report:
        return report_on(run(source if settings.host.dataset else required(source), settings), by)

    return _cached(answer, Report, "analyze", model, options)


def solve(model: object, for_: str = "batch", **options: Unpack[Options]) -> Solution:
    """The largest batch, or value of a dimension or builder argument, that fits; for "device", the smallest card."""
    target = str(options.pop("for", for_))  # type: ignore[typeddict-item]  # the option's own name is a keyword

    def answer(source: Source | None, settings: Settings, by: Listing) -> Solution:
        return solve_for(target.strip(), required(source), settings, by)

    return _cached(answer, Solution._restored, f"solve {target}", model, options)


def advise(model: object = None, **options: Unpack[Options]) -> Advice:
    """Changes that save memory, the fastest way to fit first. Each was analysed, and comes with its cost and code."""

    def answer(source: Source | None, settings: Settings, by: Listing) -> Advice:
        return advise_on(source if settings.host.dataset else required(source), settings, by)

    return _cached(answer, Advice._restored, "advise", model, options)


def compare(
    before: object, after: object, *, max_growth: str | int | None = None, **options: Unpack[Options]
) -> Comparison:
    """What a change did to memory, and which layers did it. Each is a model, a `Report`, or a saved JSON report.

    `max_growth` is a size, or a share such as "5%".
    """
    limit = None if max_growth is None else parse_growth(max_growth)
    saved = [saved_report(model) for model in (before, after)]
    if all(saved) and (
        given := [name for name, value in options.items() if value and name not in ("no_cache", "verbose")]
    ):
        raise FloodmarkError(f"Saved reports have their settings already, so {given[0]} cannot change them.")
    first, second = (report or analyze(model, **options) for report, model in zip(saved, (before, after), strict=True))
    return Comparison(first, second, limit)


def diagnose(model: object = None, *, log: object = None, **options: Unpack[Options]) -> Diagnosis:
    """What an out-of-memory error means. `log` is a path, the error's text, or the exception.

    With the model, it also finds the tensor that failed, and what had filled the memory. A text that has both the
    code and the error may be given as either.
    """
    if log is None and not isinstance(model, str | os.PathLike):
        raise FloodmarkError("No log was given. Pass the error as it was printed: --log FILE")
    is_one_text = log is None or model is None or (isinstance(model, str) and model == log == "-")
    failure = parse_log(content := text_of_log(model if log is None else log))
    if is_one_text and model is not None:
        model = f"{content}\n" if model == "-" else model
    elif is_one_text and has_keras_code(text.normalise(content)):
        own = f"{content}\n" if log == "-" or isinstance(log, BaseException) else log
        try:
            return diagnose(own, log=f"{content}\n", **options)
        except FloodmarkError as error:
            return diagnose_failure(
                failure, None, settings_from(merged({}, options)), cpu_chosen=False, unread=str(error)
            )
    has_choice = model is not None and not is_instance(model, "networkx:Graph")
    if has_choice and not options.get("backend"):  # the log may be in the words of one
        options["backend"] = next((x.name for x in all_backends() if x.name == failure.kind), None)
    source, settings, options = prepare(model, options)
    found = diagnose_failure(failure, source, settings, cpu_chosen=bool(options.get("device")) and not settings.card)
    found._verbose = bool(options.get("verbose"))
    return found


def _cached(
    answer: Callable[[Source | None, Settings, Listing], _Result],
    restore: Callable[[Json], _Result],
    question: str,
    model: object,
    options: Options,
) -> _Result:
    def named(result: _Result) -> _Result:
        _report_of(result)._file = Path(model).name if isinstance(model, str | os.PathLike) else ""
        defaults = model._options if isinstance(model, Model) else {}
        result._verbose = _report_of(result)._verbose = any(
            x.get("verbose") or x.get("by") for x in (options, defaults)
        )
        return result

    def afresh() -> _Result:
        source, settings, in_force = prepare(model, options)
        return named(answer(source, settings, listing(in_force)))

    runs_code = options.get("trust") or options.get("custom_objects") or arguments(options)
    if runs_code or options.get("no_cache") or not isinstance(model, str | os.PathLike):
        return afresh()
    options = merged({}, options)
    entry = cache.entry_for(model, settings_from(options), question, listing(options))
    if entry and (stored := cache.read(entry)):
        with contextlib.suppress(LookupError, TypeError, ValueError):
            result = named(restore(stored))
            _report_of(result)._again = lambda: _report_of(afresh())
            return result
    result = afresh()
    if entry and entry == cache.entry_for(model, settings_from(options), question, listing(options)):  # still the same
        cache.write(entry, result._document())
    return result


def _report_of(result: Report | Solution | Advice) -> Report:
    return result if isinstance(result, Report) else result.report
