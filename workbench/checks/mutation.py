"""Tests the checker: runs the checks of the built-in kernels on each mutant of their PTX."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePosixPath

from workbench.bench.progress import Progress, progress_bar
from workbench.checks.check import Judge, Script, check_script, script_of
from workbench.checks.mutants import Edits, Mutant, edited, mutants_of
from workbench.checks.scenarios import SCENARIOS, Scenario
from workbench.checks.verdict import Verdict
from workbench.experiments import all_experiments
from workbench.experiments.record import RANKS, Experiment
from workbench.runtime.cpu.backend import CpuBackend
from workbench.runtime.cpu.findings.races import Note
from workbench.runtime.cpu.program import Module, Program
from workbench.runtime.errors import InvalidArgument, KernelFault
from workbench.runtime.jit.source import is_runtime_file
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import require_integer
from workbench.runtime.world import World


@dataclass(frozen=True)
class Outcome:
    mutant: Mutant
    caught_by: str | None = None  # the check, and the first line of its finding
    note: Note | None = None  # for one that passes, a benign pattern that no original has


@dataclass
class _Check:
    name: str
    script: Script
    ranks: int
    multicast: bool
    programs: set[Program] = field(default_factory=set)  # those that it launches
    calls: int = 0
    notes: Sequence[Note] = ()

    def run(self, seeds: range, substitute: Callable[[Program], Program]) -> Verdict:
        def script(world: World) -> list[Judge]:
            assert isinstance(world.backend, CpuBackend)
            world.backend.substitute = substitute
            return self.script(world)

        return check_script(self.name, script, self.ranks, seeds, multicast=self.multicast)

    def require_original(self, seeds: range) -> None:
        def note(program: Program) -> Program:
            self.programs.add(program)
            return program

        verdict = self.run(seeds, note)
        if not verdict:
            raise KernelFault(f"An original fails the check. {verdict}")
        self.calls, self.notes = verdict.calls, verdict.notes


def run_mutants(
    names: Sequence[str] = (),
    ranks: int = 4,
    schedules: int = 8,
    progress: Progress = True,
    chosen: Callable[[Mutant], bool] | None = None,
) -> list[Outcome]:
    """Mutate the kernels `names`, by default all, whose originals must pass.

    Unless `chosen` says otherwise, the verbs are mutated only when all kernels are there to notice.
    A mutant that a rule leaves out is listed, and not run.
    """
    chosen = chosen or (lambda mutant: not (names and is_runtime_file(mutant.line.file)))
    ranks = int(RANKS.parse(ranks))
    seeds = range(require_integer("schedules", schedules, 1, 100_000))
    subjects = _subjects_of(names)
    checks: list[_Check] = []
    with progress_bar("originals", len(subjects), progress) as advance:
        for subject in subjects:
            checks += _passing_checks(subject, ranks, seeds)
            advance()
    mutants: dict[Mutant, dict[Program, Edits]] = {}
    for program in {program for check in checks for program in check.programs}:
        if not names or _kernel_of(program) in names:
            for mutant, edits in mutants_of(program.module.ptx, program.sources).items():
                if chosen(mutant):
                    mutants.setdefault(mutant, {})[program] = edits
    if not mutants:
        raise InvalidArgument(f"No check runs a synchronising step of {' or '.join(names)}.")
    checks.sort(key=lambda check: check.calls)
    outcomes = []
    with progress_bar("mutants", len(mutants), progress) as advance:
        for mutant in sorted(mutants, key=lambda m: (m.line.file, m.line.number, m.change)):
            outcomes.append(_outcome(mutant, mutants[mutant], checks, seeds))
            advance()
    return outcomes


def _subjects_of(names: Sequence[str]) -> list[Experiment | Scenario]:
    """Those that may launch the kernels. An experiment lists only those that it takes edits of."""
    for name in names:
        Kernel.builtin(name)
    kernels: list[tuple[Experiment | Scenario, Sequence[str]]] = [
        *((each, each.kernels) for each in all_experiments().values()),
        *SCENARIOS.items(),
    ]
    unlisted = set(names).difference(*(listed for _, listed in kernels))
    return [
        subject
        for subject, listed in kernels
        if not names or set(names) & set(listed) or (unlisted and not listed)
    ]


def _passing_checks(subject: Experiment | Scenario, ranks: int, seeds: range) -> Iterator[_Check]:
    """Its check, and one with multicast if that launches other builds."""
    name, script = script_of(subject, None, None, {}, ranks, 0.0, 0.0)
    plain = _Check(name, script, ranks, multicast=False)
    plain.require_original(seeds)
    yield plain
    multicast = _Check(f"{name} with multicast", script, ranks, multicast=True)
    multicast.require_original(seeds[:1])
    if multicast.programs - plain.programs:
        multicast.require_original(seeds)
        multicast.programs -= plain.programs
        yield multicast


def _kernel_of(program: Program) -> str:
    return PurePosixPath(next(iter(program.sources.first_lines))).stem


def _outcome(
    mutant: Mutant, edits: dict[Program, Edits], checks: list[_Check], seeds: range
) -> Outcome:
    @cache
    def mutated(program: Program) -> Program:
        if program not in edits:
            return program
        ptx = edited(program.module.ptx, edits[program])
        return Module(ptx, program.sources, transient=True).program(program.entry)

    if mutant.left_out:
        return Outcome(mutant)
    usual = {note for check in checks for note in check.notes}
    # Most mutants fail under any schedule, so every check gets its first before any gets more.
    for seed in seeds:
        notes: list[Note] = []
        for check in checks:
            if check.programs & edits.keys():
                verdict = check.run(range(seed, seed + 1), mutated)
                if not verdict:
                    finding = str(verdict.races[0]) if verdict.races else verdict.problem
                    return Outcome(mutant, f"{check.name}: {finding.splitlines()[0]}")
                notes += (note for note in verdict.notes if note not in usual)
        if notes:
            return Outcome(mutant, note=notes[0])
    return Outcome(mutant)
