"""The %floodmark and %%floodmark magics of a running notebook."""

import shlex
from pathlib import Path
from typing import Any

import click

from floodmark import api, cli
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.programs.messages import Cell
from floodmark.frontends.programs.reading import program_of
from floodmark.report.report import Report


def register(shell: Any) -> None:
    def floodmark(line: str, cell: str | None = None) -> Report | None:
        """The memory that this cell would need, or with one % the cells so far. It takes the options of `analyze`.

        The kernel runs nothing. The earlier cells are replayed in a process whose changes nobody else sees.
        """
        history = enumerate(shell.history_manager.input_hist_raw)
        ran = [
            (number, code) for number, code in history if not code.lstrip().startswith(("%floodmark", "%%floodmark"))
        ]
        cells = [Cell(str(Path.cwd() / f"In[{number}]"), code, is_history=cell is not None) for number, code in ran]
        cells = [Cell("", "", is_history=True), *cells, *[Cell(str(Path.cwd() / "cell"), f"\n{cell}")] * bool(cell)]
        try:
            options = cli.analyze.make_context("floodmark", shlex.split(line)).params
            if {options.pop(name) for name in ("model", "as_json", "html", "trace")} - {None, False}:
                raise FloodmarkError(
                    "The magic takes no model, --json, --html or --trace. Use the Report that it returns."
                )
            return api.analyze(program_of(Path("cell"), cells, Settings()), **options)
        except (FloodmarkError, click.ClickException, ValueError) as error:
            from IPython.core.error import UsageError

            raise UsageError(str(error)) from None

    shell.register_magic_function(floodmark, "line_cell")
