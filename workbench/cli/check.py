"""`workbench check`."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from workbench.cli import arguments
from workbench.runtime.errors import InvalidArgument, WorkbenchError
from workbench.runtime.files import read_text
from workbench.runtime.jit.source import only_code
from workbench.runtime.launch.kernel import Kernel

_MUST_CATCH = 0.95
_JSON_VERSION = 1
_Words = list[str] | None


def check(
    context: typer.Context,
    gpus: Annotated[int | None, Option(help="Of a program; by default 2.")] = None,
    include: Annotated[_Words, Option("-I", "--include", help="A folder of headers.")] = None,
    define: Annotated[_Words, Option("-D", "--define", help="NAME or NAME=VALUE.")] = None,
    flag: Annotated[_Words, Option(help="An option for nvcc, as in --flag=-std=c++20.")] = None,
    experiment: Annotated[str | None, Option(help="What a kernel's file computes.")] = None,
    ranks: int = 4,
    schedules: Annotated[int | None, Option(help="By default 8, or 32 with --mutants.")] = None,
    seed: int = 0,
    timeout: Annotated[float, Option(help="Seconds in which nothing may happen.")] = 10.0,
    blocks: Annotated[int, Option(help="Of a file's kernel, for each rank.")] = 1,
    threads: Annotated[int, Option(help="Of a file's kernel, in a block.")] = 128,
    rtol: Annotated[float, Option(help="Relative error allowed beyond rounding.")] = 0.0,
    atol: Annotated[float, Option(help="Absolute error allowed beyond rounding.")] = 0.0,
    strict: Annotated[bool, Option("--strict", help="Fail on notes too.")] = False,
    ll128: Annotated[bool, Option("--ll128", help="128 bytes land whole.")] = False,
    full_grid: Annotated[bool, Option("--full-grid", help="An H100's grids.")] = False,
    multicast: Annotated[bool, Option("--multicast", help="Emulate multicast.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
    mutants: Annotated[bool, Option("--mutants", help="Test the checker itself.")] = False,
) -> None:
    """Look for races, hangs and wrong results on the emulator.

    workbench check PROGRAM.cu --gpus 2 -- ITS ARGUMENTS checks a file that defines main(). The exit
    status is 0 if nothing was found, 1 for a finding, and 2 if it could not be checked.

    workbench check [NAME | KERNEL.cu] ... checks experiments (by default all) or your kernels, with
    parameters such as --tokens 3. FILE.py:NAME is an experiment, a kernel or a function of your
    own, also after --experiment.

    With --mutants it removes or weakens each fence, scope and
    barrier in the PTX of the built-in kernels NAME in turn, and fails unless 95% are noticed.
    """
    from workbench.checks import check as checking
    from workbench.experiments import all_experiments

    passed_on = context.meta[arguments.AFTER_DASHES]
    names, parameters = arguments.split(context.args)
    options: dict[str, Any] = {"rtol": rtol, "atol": atol, "strict": strict, "ll128": ll128}
    options |= {"full_grid": full_grid, "multicast": multicast}
    if schedules is None:
        schedules = 32 if mutants else 8
    if mutants:
        if others := [*parameters, *(name for name in options if options[name])]:
            raise InvalidArgument(f"--mutants takes no --{min(others).replace('_', '-')}.")
        raise typer.Exit(0 if _mutants(names, ranks, schedules) else 1)
    options |= {"ranks": ranks, "schedules": schedules, "seed": seed, "timeout": timeout}
    options |= parameters
    defines = {
        name: value if equals else None
        for name, equals, value in (each.partition("=") for each in define or ())
    }
    building: dict[str, Any] = {"include": include or (), "defines": defines}
    program: dict[str, Any] = {"gpus": gpus, "flags": flag or (), "arguments": passed_on}
    verdicts, failure = [], ""
    try:
        for name in names or [name for name, each in all_experiments().items() if each.kernels]:
            text = read_text(Path(name), 16 << 20) if name.endswith((".cu", ".ptx")) else None
            if text is None or gpus is not None or re.search(r"\bmain\s*\(", only_code(text)):
                subject, given = arguments.resolve(name), options | building | program
            else:
                numbers = {k: 1 if v is None else arguments.parse(v) for k, v in defines.items()}
                shape: dict[str, Any] = {"blocks": blocks, "threads": threads, "defines": numbers}
                subject = Kernel(text, file=Path(name).name, **building | shape)
                given = options | program
            verdict = checking.check(subject, arguments.resolve(experiment), **given)
            verdicts.append(verdict)
            if not as_json:
                if verdict and verdict.output:
                    print(verdict.output)
                print(verdict, flush=True)
    except WorkbenchError as error:
        print(failure := f"{type(error).__name__}: {error}", file=sys.stderr)
    if as_json:
        records = [each.as_record() for each in verdicts]
        print(json.dumps({"version": _JSON_VERSION, "checks": records, "error": failure}, indent=1))
    raise typer.Exit(2 if failure else 0 if all(verdicts) else 1)


def _mutants(names: list[str], ranks: int, schedules: int) -> bool:
    from workbench.checks.mutation import run_mutants

    outcomes = run_mutants(names, ranks, schedules)
    run = [each for each in outcomes if not each.mutant.left_out]
    for outcome in sorted(run, key=lambda each: (not each.caught_by, not each.note)):
        line, note = outcome.mutant.line, outcome.note and f"NOTED: {outcome.note}"
        finding = outcome.caught_by or note or f"MISSED: {line.text}"
        print(f"{f'{line.file}:{line.number}':34} {outcome.mutant.change:21} {finding[:120]}")
    for rule, count in Counter(each.mutant.left_out for each in outcomes).items():
        if rule:
            print(f"{count} left out, since {rule}.")
    if noted := sum(each.note is not None for each in run):
        print(f"{noted} left out, since the check reports a known benign pattern, as a note.")
    caught, counted = sum(each.caught_by is not None for each in run), len(run) - noted
    print(f"{caught} of {counted} mutants caught; no false alarm on the originals.")
    return caught >= _MUST_CATCH * counted
