"""`workbench bench`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from workbench.cli import arguments
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import require_integer
from workbench.runtime.world import World

_MAX_SIZES = 1000
_DEFAULT_SIZE = 32 << 20


def _flag(short: str, long: str, text: str) -> Any:
    return typer.Option(short, long, help=f"As in nccl-tests: {text}.", show_default=False)


def bench(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="Store the results, as .json or .csv.")] = None,
    least: Annotated[str | None, _flag("-b", "--minbytes", "the smallest size (32M)")] = None,
    most: Annotated[str | None, _flag("-e", "--maxbytes", "the largest size (32M)")] = None,
    factor: Annotated[int | None, _flag("-f", "--stepfactor", "multiply sizes by this")] = None,
    step: Annotated[str | None, _flag("-i", "--stepbytes", "or add this (1M)")] = None,
    gpus: Annotated[int | None, _flag("-g", "--ngpus", "ranks in this process (1)")] = None,
    threads: Annotated[int | None, _flag("-t", "--nthreads", "multiplies -g (1)")] = None,
    iters: Annotated[int | None, _flag("-n", "--iters", "calls in a sample (20)")] = None,
    warmup: Annotated[int | None, _flag("-w", "--warmup_iters", "calls beforehand (1)")] = None,
    dtype: Annotated[
        str | None, _flag("-d", "--datatype", "the element type, or all (float)")
    ] = None,
    op: Annotated[str | None, _flag("-o", "--op", "the reduction, or all (sum)")] = None,
    root: Annotated[str | None, _flag("-r", "--root", "a broadcast's root, or all (0)")] = None,
    checks: Annotated[int | None, _flag("-c", "--check", "checked calls, at least 1")] = None,
    graphs: Annotated[int | None, _flag("-G", "--cudagraph", "graph launches (0)")] = None,
    rtol: Annotated[float, typer.Option(help="Relative error allowed beyond rounding.")] = 0.0,
    atol: Annotated[float, typer.Option(help="Absolute error allowed beyond rounding.")] = 0.0,
) -> None:
    """Check and time an experiment's contenders, in one process or under torchrun.

    workbench bench EXPERIMENT [--KEY VALUE] ... takes whatever wb.sweep does, with commas for
    lists: --ranks 2,4,8 --tokens 1,16 --contenders workbench,torch --mode cold --devices 0,1.
    FILE.py:NAME is a wb.Experiment of your own.

    With nccl-tests' flags, as in workbench bench all_reduce -b 8 -e 128M -f 2 -g 8, it prints
    nccl-tests' table. -g takes a GPU for each rank if there are enough.
    """
    from workbench.bench import nccl_table
    from workbench.bench.sweep import sweep
    from workbench.experiments import all_experiments, all_studies, find_experiment
    from workbench.formats.results import require_suffix, save_results

    names, given = arguments.split(context.args)
    if len(names) != 1:
        known = ", ".join(all_experiments() | all_studies())
        raise InvalidArgument(f"Name one experiment: {known}.")
    require_suffix(out, ".json", ".csv")
    record = find_experiment(arguments.resolve(names[0]), studies=True)
    given = {"rtol": rtol, "atol": atol} | given
    nccl_flags = least, most, factor, step, gpus, threads, iters, warmup, checks, graphs
    as_nccl = any(flag is not None for flag in nccl_flags)
    if as_nccl:
        sizes = _sizes(least, most, factor, step or "1M")
        if isinstance(extra := given.pop("contenders", []), str):
            extra = [extra]
        in_place = [each.name for each in record.contenders if each.name == nccl_table.IN_PLACE]
        given = {
            "bytes": sizes,
            "dtype": "float32",
            "contenders": extra or ["workbench", *in_place],
            "mode": "graph" if require_integer("-G", graphs or 0, 0) else "eager",
            "samples": graphs or 5,
            "calls": 20 if iters is None else iters,
            "warmup": 1 if warmup is None else warmup,
            "checks": checks or 1,
        } | given
        if gpus is None and "ranks" not in given and "devices" not in given:
            gpus = 1
        if threads is not None and require_integer("-t", threads, 1) > 1:
            gpus = threads * (1 if gpus is None else gpus)  # one thread launches for all of them

    with _world(given, gpus) as world:
        given |= _chosen(record, world, given, dtype=dtype, op=op, root=root)
        table = sweep(record, world=world, **given)
        is_first = world is None or world.processes.rank == 0
        if out is not None and is_first:
            save_results(table, out)
        text = nccl_table.render(record, table, world, given) if as_nccl else _plain(record, table)
        if is_first:
            print(text)
    raise typer.Exit(0 if table.correct.all() else 1)


def _chosen(
    record: Any, world: World | None, given: dict[str, Any], **flags: str | None
) -> dict[str, Any]:
    """nccl-tests ignores a reduction or a root that its operation does not have."""
    known = {parameter.name: parameter for parameter in record.parameters}
    chosen = {}
    for name, text in flags.items():
        if text is None or name not in known:
            continue
        if text.lower() != "all":
            chosen[name] = arguments.parse(text)
        elif name == "root":
            ranks = world.size if world else given.get("ranks", known["ranks"].default)
            chosen[name] = range(min(known["ranks"].parse_all(ranks)))
        else:
            chosen[name] = known[name].choices
    return chosen


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([KMG]?)(?:I?B)?", text.strip().upper())
    if not found:
        raise InvalidArgument(f"{text!r} is not a size such as 8, 4K, 128M or 1G.")
    return int(float(found[1]) * 1024 ** " KMG".index(found[2] or " "))


def _sizes(least: str | None, most: str | None, factor: int | None, step: str) -> list[int]:
    size, last = (_parse_size(text) if text else _DEFAULT_SIZE for text in (least, most))
    # Where nccl-tests refuses a lone size beyond the other end's default, we run that size.
    size, last = size if least else min(size, last), last if most else max(size, last)
    sizes: list[int] = []
    multiplies = factor is not None and require_integer("-f", factor, 1) > 1
    if size > last:
        raise InvalidArgument(f"-b {least} is more than -e {most}.")
    while size <= last:
        sizes.append(size)
        size = max(size * (factor or 1), 1) if multiplies else size + _parse_size(step)
        if len(sizes) > _MAX_SIZES:
            raise InvalidArgument(f"That is more than {_MAX_SIZES} sizes; raise -i, or use -f 2.")
    return sizes


@contextmanager
def _world(given: dict[str, Any], gpus: int | None) -> Iterator[World | None]:
    """The world that the flags or torchrun describe; None leaves that to the sweep."""
    backend, devices = given.get("backend", "auto"), given.pop("devices", None)
    if "WORLD_SIZE" in os.environ:
        if (gpus or 1) != 1 or devices is not None:
            raise InvalidArgument(
                "Under torchrun each process has one rank; leave out -g, -t and --devices."
            )
        with World.from_process_group(backend=backend) as world:
            yield world
            with world.processes.starting():
                world.rendezvous("the end")  # rank 0 may hold the store
        torch.distributed.destroy_process_group()
    elif gpus is None and devices is None:
        yield None
    else:
        if devices is None and backend != "cpu" and 1 < (gpus or 0) <= torch.cuda.device_count():
            devices = list(range(gpus or 0))
        listed = [devices] if isinstance(devices, int | str) else devices
        with World(gpus, backend=backend, devices=listed) as world:
            yield world


def _plain(record: Any, table: Any) -> str:
    lines = []
    places = table.reindex(columns=["device", "topology", "transport"]).drop_duplicates()
    for device, topology, transport in places.itertuples(index=False):
        untimed = "; the emulator checks and counts, and times nothing" * (topology == "emulated")
        lines.append(f"# {record.name} on {device} ({topology}, {transport}){untimed}")
    figures = ["latency_us", "algbw", "busbw", "latency_floor_us", "copy_floor_us", "host_us"]
    errors = ["max_error", "error_ratio"]
    wanted = [*(each.name for each in record.parameters), "contender", "correct", *errors, *figures]
    wanted += ["communication_us", "added_us", "wire_bytes", "hops"]
    shown = table.reindex(columns=wanted).dropna(axis=1, how="all")
    for name in shown.columns.intersection(errors):  # two decimals would hide them
        shown[name] = shown[name].map("{:.3g}".format, na_action="ignore")
    lines.append(shown.round(2).to_string(index=False, na_rep="-", float_format="{:.10g}".format))
    wrong = table[~table.correct]
    lines += [f"# {row.contender} is wrong: {row.note}" for row in wrong.itertuples()]
    lines += [f"# {name} was left out: {why}" for name, why in table.attrs["skipped"].items()]
    return "\n".join(lines)
