"""Tests the checker: breaks each synchronising step of the built-in kernels, one at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from workbench.bench.check import check
from workbench.bench.progress import Progress, progress_bar
from workbench.experiments import all_experiments
from workbench.experiments.record import Experiment
from workbench.runtime.errors import KernelFault
from workbench.runtime.kernel import Kernel
from workbench.runtime.source import is_runtime_file, only_code

_CALL = r"\((?:[^(){};]|\([^();]*\)|\{[^{}]*\})*\);"
# What is removed, how it is found, and what is left in its place.
_STEPS = (
    ("fence", r"\b(?:wb::)?fence\(\);", ";"),
    ("release", r"(?<=Order::)release(?=>\()", "relaxed"),
    ("acquire", r"(?<=Order::)acquire(?=>\()", "relaxed"),
    ("barrier", r"\b(?:__syncthreads|__syncwarp|(?:wb::)?cluster_sync)\(\);", ";"),
    ("PDL wait", rf"\blaunch\.wait_for_predecessor{_CALL}", ";"),
    ("buffer rotation", r"(?<=comm\.)buffer(?=<)", "workspace"),
    ("buffer rotation", r"\b(?:epoch\(\)|step|unsigned\(step\)) % 2", "0"),
    ("clear", rf"\bdetail::clear_received{_CALL}", ";"),
    ("signal or wait", rf"\bcomm\.(?:signal|wait|meet)\w*{_CALL}", ";"),
    ("greeting", rf"\bcomm\.(?:greet|leave){_CALL}|(?<=\s)wait_for_greeting\(peer, site\);", ";"),
)


@dataclass(frozen=True)
class Mutant:
    step: str
    file: str
    line: int
    text: str  # the whole file, changed


@dataclass(frozen=True)
class Outcome:
    mutant: Mutant
    caught_by: str | None  # the first line of the finding


def communication_kernels() -> dict[str, list[Experiment]]:
    """Every built-in kernel that an experiment launches, with those that do."""
    users: dict[str, list[Experiment]] = {}
    for experiment in all_experiments().values():
        for name in experiment.kernels:
            users.setdefault(name, []).append(experiment)
    return users


def mutants_of(file: str, text: str) -> Iterator[Mutant]:
    code = only_code(text)
    for step, pattern, replacement in _STEPS:
        for found in re.finditer(pattern, code):
            before = code[: found.start()]
            # Inside an #if is a verb's PTX or its twin, not a step of a protocol.
            if len(re.findall(r"(?m)^#if", before)) == len(re.findall(r"(?m)^#endif", before)):
                changed = text[: found.start()] + replacement + text[found.end() :]
                yield Mutant(step, file, before.count("\n") + 1, changed)


def run_mutants(
    names: Sequence[str] = (),
    ranks: int = 4,
    schedules: int = 8,
    progress: Progress = True,
    chosen: Callable[[Mutant], bool] | None = None,
) -> list[Outcome]:
    """Mutate the kernels `names`, by default all, whose originals must pass.

    Unless `chosen` says otherwise, the verbs are mutated only when all kernels are there to notice.
    """
    chosen = chosen or (lambda mutant: not (names and is_runtime_file(mutant.file)))
    experiments = {
        name: each for name, each in communication_kernels().items() if not names or name in names
    }
    kernels = {name: Kernel.builtin(name) for name in experiments}
    files = {file: text for each in kernels.values() for file, text in each.parsed.files.items()}
    mutants = [
        mutant
        for file, text in sorted(files.items())
        if not file.startswith("emulator/")
        for mutant in mutants_of(file, text)
        if chosen(mutant)
    ]

    def finding(name: str, kernel: Kernel) -> str | None:
        for experiment in experiments[name]:
            if not (
                verdict := check(
                    kernel, experiment, ranks=ranks, schedules=schedules, progress=False
                )
            ):
                first = str(verdict.races[0]) if verdict.races else verdict.problem
                return f"{name}: {first.splitlines()[0]}"
        return None

    outcomes = []
    with progress_bar("mutants", len(kernels) + len(mutants), progress) as advance:
        for name, kernel in kernels.items():
            if alarm := finding(name, kernel):
                raise KernelFault(f"An original fails the check. {alarm}")
            advance()
        for mutant in mutants:
            findings = (
                finding(
                    name, kernels[name].replace(files[mutant.file], mutant.text, file=mutant.file)
                )
                for name in _likely_users_first(mutant, kernels)
            )
            outcomes.append(Outcome(mutant, next(filter(None, findings), None)))
            advance()
    return outcomes


def _likely_users_first(mutant: Mutant, kernels: dict[str, Kernel]) -> list[str]:
    """The kernels that include the mutant's file, led by those that name the verb it is in."""
    above = "\n".join(mutant.text.splitlines()[: mutant.line])
    verb = (re.findall(r"WB_VERB [^(\n]*?(\w+)\(", above) or [""])[-1]
    entered = "(wb::Comm comm"
    word = {"run_alone": entered, "run_comm": entered, "signal_where": "comm.meet"}.get(verb)
    word = word or f"comm.{verb}"
    including = [name for name, kernel in kernels.items() if mutant.file in kernel.parsed.files]
    return sorted(including, key=lambda name: word not in kernels[name].source)
