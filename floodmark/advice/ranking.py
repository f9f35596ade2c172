"""Analyses each change, keeps those that help, and combines them where none is enough alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import inf, prod

from floodmark.advice.change import Change
from floodmark.analysis import Analysis, run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.progress import advance, announce
from floodmark.frontends.source import Source

_WORTHWHILE = 0.05  # a smaller saving drowns in the spread between runs
_NEGLIGIBLE = 0.01  # of what a device needs; a pool's holes move by as much with any change

# Gives the change that closes what is left of the gap: a smaller batch.
Finish = Callable[[Source, Analysis], Change | None]


@dataclass(frozen=True)
class Trial:
    changes: tuple[Change, ...]
    analysis: Analysis

    @property
    def alters_results(self) -> bool:
        return any(change.alters_results for change in self.changes)


class Trials:
    def __init__(self, source: Source | None, baseline: Analysis) -> None:
        self.source = source
        self.baseline = baseline

    def attempt(self, changes: Sequence[Change]) -> Trial | None:
        """None where the changed model cannot be built: the change does not apply to it."""
        announce(f"Trying: {changes[-1].title}")
        settings = self.baseline.settings
        if self.baseline.step.mode == "generation" and not (self.baseline.stage and self.baseline.stage.place.line):
            settings = replace(settings, stage=None)  # the other stage may then be the larger
        for change in changes:
            settings = change.apply(settings)
        try:
            return Trial(tuple(changes), run(self.source, settings, one_call=True))
        except FloodmarkError:
            return None

    def singly(self, changes: Iterable[Change]) -> list[Trial]:
        """Of one kind's variants, mildest first, the first that fits, or else the one that saves most."""
        chosen = []
        kinds = [list(variants) for _, variants in groupby(changes, key=lambda change: change.kind)]
        for done, variants in enumerate(kinds):
            advance(done, len(kinds) + 1)  # a smaller batch comes last
            helpful: list[Trial] = []
            for change in variants:
                trial = self.attempt([change]) if not change.may_help or change.may_help() else None
                if trial and self.helps(trial.analysis, self.baseline):
                    helpful.append(trial)
                    if trial.analysis.fits and not self.baseline.fits:
                        helpful = [trial]
                        break
            chosen += sorted(helpful, key=lambda trial: -self.saving(trial)[0])[:1]
        return chosen

    def time_ratio(self, trial: Trial) -> float:
        """The estimated time for each sample, over that before."""
        before, after = self.baseline, trial.analysis
        if not before.seconds or not after.seconds:
            return 1.0
        ratio = after.seconds / max(after.batch, 1) / (before.seconds / max(before.batch, 1))
        return round(ratio * prod(change.slowdown for change in trial.changes), 3)

    def saving(self, trial: Trial) -> tuple[int, Device]:
        """Live bytes at the peak where those fall, or else what the allocator needs; on the device that gains."""
        before, after = self.baseline, trial.analysis
        gained = [device for device in self._devices(before) if _gain(after, before, device)]
        device = gained[0] if gained else before.critical_device
        peaks = [analysis.execution.timeline.peak(device) for analysis in (before, after)]
        if peaks[0] - peaks[1] >= _WORTHWHILE * peaks[0]:
            return peaks[0] - peaks[1], device
        return before.required(device) - after.required(device), device

    def helps(self, after: Analysis, before: Analysis) -> bool:
        """It must not gain on one device by failing on the other."""
        spoils = any(before.fits_on(device) and after.fits_on(device) is False for device in after.execution.demands)
        return not spoils and any(_gain(after, before, device) for device in self._devices(before))

    def _devices(self, before: Analysis) -> list[Device]:
        """Those that run out; with none, all that hold something large."""
        devices = sorted(before.execution.demands, reverse=True)
        has_dataset = before.settings.host.dataset or before.step.host.dataset
        return [d for d in devices if before.fits_on(d) is False] or (devices if has_dataset else devices[:1])

    def plan(self, singles: Sequence[Trial], finish: Finish) -> Trial | None:
        """A combination that beats each single change: one that leaves the results alone, or else any that fits."""
        others = [trial for trial in singles if trial.changes[0].kind != "batch"]
        alone = [trial for trial in singles if trial.analysis.fits]
        to_beat = min((self.time_ratio(trial) for trial in alone if not trial.alters_results), default=inf)
        harmless = [trial for trial in others if not trial.alters_results and self.time_ratio(trial) < to_beat]
        may_finish = not any(trial.alters_results for trial in singles if trial.changes[0].kind == "batch")
        found = self._combined(harmless, finish if may_finish else None)
        if found and len(found.changes) > 1 and self.time_ratio(found) < to_beat:
            return found
        return None if alone else self._combined(others, finish)

    def _combined(self, singles: Sequence[Trial], finish: Finish | None) -> Trial | None:
        """Adds changes, the least burdensome and then the fastest first, and drops the needless."""
        place = {trial.changes[0]: index for index, trial in enumerate(singles)}
        best, fitting = Trial((), self.baseline), None
        for trial in sorted(
            singles, key=lambda x: (max(x.changes[0].burden, 1), self.time_ratio(x), -self.saving(x)[0])
        ):
            longer = (
                self.attempt(sorted((*best.changes, *trial.changes), key=place.__getitem__)) if best.changes else trial
            )
            if longer and self.helps(longer.analysis, best.analysis):
                best = longer
                if fitting := self._finished(best, finish):
                    break
        for change in sorted(best.changes if fitting else (), key=lambda change: -change.burden):
            others = [other for other in best.changes if other is not change]
            shorter = self.attempt(others) if others else None
            if fitting and shorter and (enough := self._finished(shorter, finish)):
                is_better = change.alters_results or self.time_ratio(enough) <= self.time_ratio(fitting)
                best, fitting = (shorter, enough) if is_better else (best, fitting)
        return fitting

    def _finished(self, trial: Trial, finish: Finish | None) -> Trial | None:
        if trial.analysis.fits:
            return trial
        last = finish(self.source, trial.analysis) if self.source and finish else None
        longer = last and self.attempt([*trial.changes, last])
        return longer if longer and longer.analysis.fits else None


def _gain(after: Analysis, before: Analysis, device: Device) -> bool:
    if device not in after.execution.demands:
        return False
    old, new = before.execution.demands[device], after.execution.demands[device]
    peaks = [analysis.execution.timeline.peak(device) for analysis in (before, after)]
    if peaks[1] > peaks[0] or new.allocator - old.allocator > _NEGLIGIBLE * before.required(device):
        return False
    if before.step.origin.framework == "onnx" and old.allocator - new.allocator >= _WORTHWHILE * old.allocator:
        return True  # session options change the arena, not the tensors
    return peaks[0] - peaks[1] >= _WORTHWHILE * peaks[0] or bool(after.fits_on(device) and not before.fits_on(device))
