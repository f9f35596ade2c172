"""The result of an analysis."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from floodmark.analysis import Analysis
from floodmark.analyzer.collector import collector_paused
from floodmark.options import Listing
from floodmark.report.record import Record
from floodmark.report.recording import gap_rows, record_of
from floodmark.report.result import Result

if TYPE_CHECKING:
    from rich.console import RenderableType

    from floodmark.report.page.data import Earlier
    from floodmark.report.page.extras import Extra


class Report(Result):
    """The peak of one step, and what is alive then."""

    def __init__(self, origin: Analysis | dict[str, Any], with_ops: bool = False, with_tensors: bool = False) -> None:
        self._origin, self._lists = origin, (with_ops, with_tensors)
        self._again: Callable[[], Report] | None = None  # of one from the cache: analyses the model after all
        self._file = ""  # names the page; the JSON is the same wherever the model came from
        if isinstance(origin, Analysis):
            demand = origin.execution.demands[origin.device]
            self._figures = origin.peak, (demand.low, demand.high), origin.required(origin.device), origin.verdict
        else:
            compute = self._record.compute
            low, high = compute.peak_range_bytes
            self._figures = compute.peak_bytes, (low, high), compute.required_bytes, self._record.fits

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Read back what `to_dict` or `--json` gave."""
        from floodmark.report.reading import checked_report

        return cls(checked_report(data))

    @cached_property
    def _record(self) -> Record:
        """Made on first use: a caller that tries many sizes wants only the figures."""
        origin = self._origin
        return record_of(origin, *self._lists) if isinstance(origin, Analysis) else msgspec.convert(origin, Record)

    @collector_paused()
    def _document(self) -> dict[str, Any]:
        """A report that was read back stays whole, with any keys of a later version."""
        return msgspec.to_builtins(self._record) if isinstance(self._origin, Analysis) else self._origin

    @property
    def peak_bytes(self) -> int:
        """Live tensor bytes at the peak on the compute device."""
        return self._figures[0]

    @property
    def peak_range_bytes(self) -> tuple[int, int]:
        return self._figures[1]

    @property
    def required_bytes(self) -> int:
        """The memory that the compute device must have."""
        return self._figures[2]

    @property
    def fits(self) -> bool | None:
        """None where no device has a capacity, or where all that was seen fits and the report is not complete."""
        return self._figures[3]

    @property
    def complete(self) -> bool | None:
        """If not, the figures are lower bounds. None for a report of a release that did not tell."""
        return not self._origin.gaps if isinstance(self._origin, Analysis) else self._record.complete

    @property
    def gaps(self) -> list[dict[str, Any]]:
        """What was not seen, as in the JSON."""
        rows = gap_rows(self._origin) if isinstance(self._origin, Analysis) else self._record.gaps
        return list(msgspec.to_builtins(rows or []))

    def to_html(self) -> str:
        """One page that works offline. For a report that was read back, it shows what the JSON holds."""
        return self._page()

    def to_trace(self) -> str:
        """The timeline in the Chrome trace format, for Perfetto. One that was read back gives what the JSON holds."""
        from floodmark.report.trace import trace

        return trace(self._record, self._analysis)

    @cached_property
    def _analysis(self) -> Analysis | None:
        """None for a report that was read back."""
        origin = self._again()._origin if self._again else self._origin
        return origin if isinstance(origin, Analysis) else None

    def _page(self, *extras: Extra, earlier: Earlier | None = None) -> str:
        from floodmark.report.page.markup import page

        return page(self._record, self._analysis, self._file, extras, earlier)

    def _repr_html_(self) -> str:
        from floodmark.report.page.markup import framed

        return framed(self.to_html())

    def _view(self) -> RenderableType:
        from floodmark.report.terminal import report_view

        return report_view(self._record, self._verbose)

    def __repr__(self) -> str:
        return f"<floodmark.Report peak_bytes={self.peak_bytes} fits={self.fits}>"


def report_on(analysis: Analysis, by: Listing) -> Report:
    return Report(analysis, with_ops=by == "op", with_tensors=by == "tensor")
