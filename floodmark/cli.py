"""The floodmark command."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from floodmark import api
from floodmark.advice.advice import Advice
from floodmark.analyzer import progress
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.cards import all_cards, reserve_bytes
from floodmark.analyzer.hardware.machines import all_machines
from floodmark.analyzer.units import format_bytes
from floodmark.comparison import Comparison
from floodmark.frontends.keras.environment import ONLY_TO_ANALYSE
from floodmark.frontends.tracing.muting import STDERR, STDOUT, muted
from floodmark.output import check_destination, write_whole
from floodmark.report.record import SCHEMA
from floodmark.report.report import Report
from floodmark.report.result import Result
from floodmark.solution import Solution

DOES_NOT_FIT, BAD_INPUT, CANNOT_TELL, INTERRUPTED = 1, 2, 3, 130

_TARGETS = (
    "batch (default), prompt, new-tokens, device, gpus, concurrency, workers, a name as in --dim, or several as A,B."
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
_html_option = click.option("--html", type=Path, metavar="FILE", help="Also write a self-contained page.")
_OPTIONS = (
    click.option("--mode", metavar="MODE", help="training (Keras's default), inference (ONNX's) or generation."),
    click.option("--batch", metavar="N", help="Default: 32 for Keras; 1 for ONNX, and in a generation."),
    click.option("--prompt", metavar="N", help="The tokens that a generation starts from."),
    click.option("--new-tokens", metavar="N", help="The tokens that it adds."),
    click.option("--lora", metavar="RANK", help="Train adapters on a frozen model."),
    click.option("--quantize", metavar="int8|int4|nf4|float8", help="As Keras or bitsandbytes does."),
    click.option(
        "--dim",
        "dims",
        metavar="NAME=N",
        multiple=True,
        help="A dimension, a builder's argument or a script's constant.",
    ),
    click.option("--input-shape", metavar="[INPUT=]A,B,C", multiple=True, help="An input's shape, without the batch."),
    click.option(
        "--device", metavar="NAME|SIZE", help='Such as T4, "RTX 3090", colab, g5.xlarge or 11GiB. Default: cpu.'
    ),
    click.option("--gpus", metavar="N", help="Split the batch over N such cards, each with the whole model."),
    click.option(
        "--backend", metavar="tensorflow|jax|torch", help="Default: the program's, or that of Keras's settings."
    ),
    click.option("--runtime", metavar="NAME", help="tensorflow, xla or onnxruntime. Default: the framework's choice."),
    click.option("--ort-optimization", metavar="LEVEL", help="ONNX Runtime's: none, basic, extended or all (default)."),
    click.option("--ort-arena", metavar="on|off", help="Its enable_cpu_mem_arena. Default: on."),
    click.option("--ort-memory-pattern", metavar="on|off", help="Its enable_mem_pattern. Default: on."),
    click.option("--ort-memory-reuse", metavar="on|off", help="Its enable_mem_reuse. Default: on."),
    click.option("--concurrency", metavar="N", help="Requests at once in one ONNX Runtime session."),
    click.option("--workers", metavar="N", help="Such processes on one machine."),
    click.option("--order", metavar="runtime|minimal", help="The order of ops to measure. Default: runtime."),
    click.option("--optimizer", metavar="NAME", help="Such as adam or sgd. Default: the compiled model's."),
    click.option("--loss", metavar="NAME", help="Such as mse. Default: the compiled model's."),
    click.option("--precision", metavar="NAME", help="Such as mixed_float16. Default: the model's."),
    click.option("--place", metavar="LAYER=cpu", multiple=True, help="Keep layers on the host; takes glob patterns."),
    click.option("--host-memory", metavar="SIZE", help="The RAM to judge the host against."),
    click.option("--dataset", metavar="AxBxC[:DTYPE]", multiple=True, help="An array held in RAM."),
    click.option("--by", metavar="layer|op|tensor", help="The rows of the report's table. Default: layer."),
    click.option("--custom-objects", metavar="MODULE", help="The module or .py file with a saved model's own layers."),
    click.option("--trust", is_flag=True, help="Let a saved model run the code that it holds."),
    click.option("--stage", metavar="N", help="The step of a program to describe. Default: the one that needs most."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the results kept on disk."),
    click.option("-v", "--verbose", is_flag=True, help="Also print every cause, the tables and the assumptions."),
    _json_option,
)


class _PassingArguments(click.Command):
    """What follows the model and -- is the program's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        own, passed = args[:cut], args[cut + 1 :]
        if passed and not isinstance(self.make_parser(ctx).parse_args(own[:])[0].get("model"), str):
            own, passed = [*own, "--", passed[0]], passed[1:]
        rest = super().parse_args(ctx, own)
        ctx.params["args"] = passed
        return rest


def _with_options(command: Callable[..., int]) -> Callable[..., int]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="floodmark")
def commands() -> None:
    """How much memory a neural network needs, and why, without running it.

    MODEL is a .onnx, .keras or .h5 file, a Keras config, a SavedModel folder, FILE.py:FUNCTION, FILE.py:VARIABLE,
    a script or notebook, a Hugging Face model as OWNER/NAME or its folder, a pasted model.summary(), or - for
    standard input. A script's own arguments follow --.

    Exit status: 0 done, and it fits; 1 it does not fit; 2 bad input; 3 cannot tell, as not all was seen.
    """


@commands.command(cls=_PassingArguments)
@click.argument("model", required=False)
@_with_options
@_html_option
@click.option("--trace", type=Path, metavar="FILE", help="Also write the timeline as a Chrome trace, for Perfetto.")
def analyze(model: str | None, as_json: bool, html: Path | None, trace: Path | None, **options: Any) -> int:
    """Whether it fits, and what fills the memory."""
    check_destination(html, model, options["custom_objects"])
    check_destination(trace, model, options["custom_objects"], flag="--trace")
    if html and trace and html.resolve() == trace.resolve():
        raise FloodmarkError("--html and --trace name one file. Give each its own.")
    with _working():
        report = api.analyze(model, **_for_page(options, html or trace))
    if trace:
        write_whole(trace, report.to_trace(), "--trace")
    return _finish(report, report.fits, html, as_json)


@commands.command(cls=_PassingArguments)
@click.argument("model")
@click.option("--for", "target", default="batch", metavar="WHAT", help=_TARGETS)
@_with_options
@_html_option
def solve(model: str, target: str, as_json: bool, html: Path | None, **options: Any) -> int:
    """The largest batch or dimension that fits, the smallest card, or the fewest cards."""
    check_destination(html, model, options["custom_objects"])
    with _working():
        solution = api.solve(model, target, **_for_page(options, html))
    return _finish(solution, solution.value is not None and solution.report.fits, html, as_json)


@commands.command(cls=_PassingArguments)
@click.argument("model", required=False)
@_with_options
@_html_option
def advise(model: str | None, as_json: bool, html: Path | None, **options: Any) -> int:
    """Changes that save memory, best first, with code to paste."""
    check_destination(html, model, options["custom_objects"])
    with _working():
        advice = api.advise(model, **_for_page(options, html))
    return _finish(advice, advice.report.fits, html, as_json)


@commands.command(cls=_PassingArguments)
@click.argument("model", metavar="BEFORE")
@click.argument("after")
@click.option("--max-growth", metavar="SIZE|N%", help="Exit with status 1 if the need or the peak grows by more.")
@_with_options
@_html_option
def compare(model: str, after: str, as_json: bool, html: Path | None, **options: Any) -> int:
    """What a change did to memory. Each side is a model or a saved JSON report."""
    check_destination(html, model, after, options["custom_objects"])
    with _working():
        comparison = api.compare(model, after, **_for_page(options, html))
    return _finish(comparison, comparison.passes, html, as_json)


@commands.command(cls=_PassingArguments)
@click.argument("model", required=False)
@click.option("--log", metavar="FILE", help="The error as pasted, or - for standard input. By default it is in MODEL.")
@_with_options
def diagnose(model: str | None, log: str | None, as_json: bool, **options: Any) -> int:
    """What an out-of-memory error means, and with MODEL its cause."""
    with _working():
        diagnosis = api.diagnose(model, log=log, **options)
    _show(diagnosis, as_json)
    return _status(diagnosis.fits, diagnosis.complete)


@commands.command()
@_json_option
def devices(as_json: bool) -> int:
    """The cards and machines that --device knows by name."""
    cards = [(card, ".".join(map(str, card.compute_capability)), reserve_bytes(card)) for card in all_cards()]
    if as_json:
        keys = ("name", "capacity_bytes", "compute_capability", "reserve_bytes")
        rows = [(card.name, card.memory_bytes, capability, reserve) for card, capability, reserve in cards]
        _print_json(
            {
                "schema": SCHEMA,
                "devices": [dict(zip(keys, row, strict=True)) for row in rows],
                "machines": [x._asdict() | {"card": x.card.name} for x in all_machines()],
            }
        )
    else:
        from floodmark.report.terminal import table

        texts = ((c.name, format_bytes(c.memory_bytes), format_bytes(c.memory_bytes - r), cc) for c, cc, r in cards)
        _print_view(table("Cards", ("name", ">memory", ">left to TensorFlow", ">compute capability"), texts))
        machines = ((x.name, f"{x.gpus} x {x.card.name}", format_bytes(x.host_memory)) for x in all_machines())
        _print_view(table("Machines", ("name", "cards", ">RAM"), machines))
    return 0


def _for_page(options: Any, page: Path | None) -> Any:
    """A page shows more than the cache holds."""
    return options | {"no_cache": True} if page else options


def _finish(
    result: Report | Solution | Advice | Comparison, verdict: bool | None, page: Path | None, as_json: bool
) -> int:
    if page:
        write_whole(page, result.to_html())
    _show(result, as_json)
    return _status(verdict, result.complete)


def _status(verdict: bool | None, complete: bool | None) -> int:
    return DOES_NOT_FIT if verdict is False else CANNOT_TELL if complete is False else 0


def _show(result: Result, as_json: bool) -> None:
    if as_json:
        _print_json(result._document())
    else:
        _print_view(result._view())


def _print_json(data: dict[str, Any]) -> None:
    _print(json.dumps(data) + "\n")


def _print_view(view: Any) -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 120, highlight=False)
    with _writing(), console.capture() as captured:
        console.print(view, crop=False)
    _print("".join(f"{line.rstrip(' ')}\n" for line in captured.get().splitlines()))


def _print(text: str) -> None:
    with _writing():
        print(text, end="", flush=True)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _abandon(STDOUT)
        if not isinstance(error, BrokenPipeError):  # then the reader has seen enough, and the status is the verdict
            raise FloodmarkError(f"Cannot write the output: {error.strerror}. Send it somewhere else.") from None


def _abandon(descriptor: int) -> None:
    """Or Python's own last flush would fail too, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextlib.contextmanager
def _working() -> Iterator[None]:
    """Shows progress on a terminal, and keeps what native code or a child process prints out of the output."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(muted(STDOUT))
        real_errors = stack.enter_context(muted(STDERR))
        if real_errors.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

            columns = SpinnerColumn("line"), BarColumn(20), TextColumn("{task.description}", markup=False)
            options: Any = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
            bar = stack.enter_context(Progress(*columns, console=Console(file=real_errors), **options))
            task = bar.add_task("Reading the model", total=None)
            stack.callback(progress.listener.reset, progress.listener.set(lambda x: bar.update(task, description=x)))
            counted = progress.counter.set(lambda done, total: bar.update(task, completed=done, total=total))
            stack.callback(progress.counter.reset, counted)
        yield


def main() -> NoReturn:
    os.environ.update(ONLY_TO_ANALYSE)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _writing() if {"-h", "--help", "--version"} & set(sys.argv) else contextlib.nullcontext():
            sys.exit(commands.main(prog_name="floodmark", standalone_mode=False))
        sys.exit(0)  # the reader of the help has gone
    except click.exceptions.NoArgsIsHelpError as error:
        _fail(error.format_message(), BAD_INPUT)
    except click.ClickException as error:
        _fail(f"floodmark: {error.format_message()} See floodmark --help.", BAD_INPUT)
    except FloodmarkError as error:
        from floodmark.report.terminal import plain

        _fail("floodmark: " + "\n".join(plain(line).plain for line in str(error).splitlines()), BAD_INPUT)
    except (click.Abort, KeyboardInterrupt):
        _fail("floodmark: interrupted.", INTERRUPTED)
    except Exception as error:  # Python's own status, 1, would read as "does not fit"
        cause = ascii(error)[:300]
        _fail(f"floodmark: internal error: {cause}. The library call gives a traceback to report.", BAD_INPUT)


def _fail(message: str, status: int) -> NoReturn:
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        _abandon(STDERR)
    sys.exit(status)
