"""What a check found, and how that reads."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from workbench.experiments.compare import Comparison
from workbench.runtime.cpu.emulation import Emulation
from workbench.runtime.cpu.findings.events import Activity, activity_in
from workbench.runtime.cpu.findings.races import Note, Race, notes_in, races_in
from workbench.runtime.errors import KernelFault

_MOST_RACES, _MOST_NOTES = 3, 4


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the check passed. Otherwise `seed` repeats the failure; `wb.plot` draws it."""

    subject: str
    ranks: int
    schedules: int
    calls: int
    seed: int | None = None
    races: list[Race] = field(default_factory=list)
    problem: str = ""  # a wrong result, a fault or a wait that never ended
    activity: list[Activity] = field(default_factory=list)
    max_error: float = math.nan  # the largest distance from the oracle; NaN if none was compared
    error_ratio: float = math.nan  # the largest error over its element's allowance
    notes: list[Note] = field(default_factory=list)  # they fail only a strict check
    unit: str = "rank"  # a program has GPUs
    output: str = ""  # the end of what a program printed, in its last run

    def with_schedule(self, emulation: Emulation, problem: str, strict: bool) -> "Verdict":
        """With what one more schedule has shown."""
        assert emulation.tracker is not None
        report, launches = emulation.tracker.report(), emulation.tracked
        unwritten = emulation.unwritten and f"KernelFault: {emulation.unwritten}"
        verdict = replace(
            self,
            schedules=self.schedules + 1,
            problem="\n\n".join(filter(None, [unwritten, problem])),
            notes=sorted({*self.notes, *notes_in(report, launches)}, key=str),
            races=races_in(report, launches),
        )
        if not (verdict.problem or verdict.races or (strict and verdict.notes)):
            return verdict
        activity = activity_in(emulation.tracker.events(), launches, verdict.races)
        return replace(verdict, seed=emulation.seed, activity=activity)

    @property
    def passed(self) -> bool:
        return self.seed is None

    def __bool__(self) -> bool:
        return self.passed

    def require(self) -> "Verdict":
        """Raise `KernelFault` unless the check passed."""
        if not self.passed:
            raise KernelFault(str(self))
        return self

    def around_failure(self) -> list[Activity]:
        """The synchronising steps around the first race; without one, each rank's last steps."""
        return self.activity

    def as_record(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        plain = ("ranks", "schedules", "seed", "problem", "output")
        races = [{**asdict(each), "lacking": each.lacking} for each in self.races]
        of_a_race = ("where", "earlier", "later", "lacking")
        return {
            "subject": self.subject,
            "topology": "emulated",
            "passed": self.passed,
            **{name: getattr(self, name) for name in plain},
            "races": [{name: race[name] for name in of_a_race} for race in races],
            "notes": [asdict(each) for each in self.notes],
        }

    @property
    def headline(self) -> str:
        is_program = self.unit != "rank"
        units = f"{self.ranks} {self.unit}{'s' * (self.ranks > 1)}"
        about = f"{self.subject} at {units} on the CPU emulator"
        errors = "" if is_program else Comparison(None, self.max_error, self.error_ratio).summary()
        if not self.passed:
            return f"FAILED: {about}. seed={self.seed} repeats this. {errors}".rstrip()
        calls = f"{self.calls} {'launches' if is_program else 'calls'}"
        return f"PASSED: {about}; {self.schedules} schedules of {calls}. {errors}".rstrip()

    @property
    def picture_title(self) -> str:
        if self.races:
            return "The steps around the first race, in the order in which they ran"
        return f"The last steps of each {self.unit}, in the order in which they ran"

    def __repr__(self) -> str:
        if self.passed:
            return "\n".join(filter(None, [self.headline, self._listed_notes()]))
        parts = [self.headline, *map(str, self.races[:_MOST_RACES])]
        if len(self.races) > _MOST_RACES:
            parts.append(f"And {len(self.races) - _MOST_RACES} more races, in `races`.")
        parts += self.problem, self.output and f"It printed:\n{self.output}"
        return "\n\n".join(filter(None, [*parts, self._drawing(), self._listed_notes()]))

    def _repr_html_(self) -> str:
        from workbench.checks.verdict_page import page

        return page(self, _MOST_RACES)

    def _listed_notes(self) -> str:
        lines = [f"  {note}" for note in self.notes[:_MOST_NOTES]]
        if len(self.notes) > _MOST_NOTES:
            lines.append(f"  and {len(self.notes) - _MOST_NOTES} more, in `notes`")
        return "\n".join(["Notes, which fail only a strict check:", *lines]) if lines else ""

    def _drawing(self) -> str:
        if not self.activity:
            return ""
        width = max(len(text) for each in self.activity for text in (each.label, each.heading)) + 3
        headings = dict(sorted({each.column: each.heading for each in self.activity}.items()))
        rows = ["".join(f"  {each:{width - 2}}" for each in headings.values()).rstrip()]
        for each in self.activity:
            rows.append(" " * width * each.column + ("! " if each.races else "  ") + each.label)
        return "\n".join([f"{self.picture_title}:", *rows])
