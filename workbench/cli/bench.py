"""`workbench bench`."""

from pathlib import Path
from typing import Annotated

import typer

from workbench.cli import arguments
from workbench.runtime.errors import InvalidArgument


def bench(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="Store the results, as .json or .csv.")] = None,
) -> None:
    """Check and time an experiment's contenders.

    workbench bench EXPERIMENT [--KEY VALUE] ... takes whatever wb.sweep does, with commas for
    lists: --ranks 2,4,8 --tokens 1,16 --contenders workbench,torch --mode cold --backend cpu.
    """
    from workbench.bench.results import save_results
    from workbench.bench.sweep import sweep
    from workbench.experiments import all_experiments, find_experiment

    names, parameters = arguments.split(context.args)
    if len(names) != 1:
        raise InvalidArgument(f"Name one experiment: {', '.join(all_experiments())}.")
    if out is not None and out.suffix.lower() not in (".json", ".csv"):
        raise InvalidArgument(f"{out} must end in .json or .csv.")
    record = find_experiment(names[0])
    table = sweep(record, **parameters)
    if out is not None:
        save_results(table, out)
    for place in table[["device", "topology"]].drop_duplicates().itertuples():
        untimed = "; the emulator checks and counts, and times nothing" * (
            place.topology == "emulated"
        )
        print(f"# {record.name} on {place.device} ({place.topology}){untimed}")
    figures = ["latency_us", "algbw", "busbw", "latency_floor_us", "copy_floor_us", "host_us"]
    wanted = [*(each.name for each in record.parameters), "contender", "correct", *figures]
    shown = table.reindex(columns=[*wanted, "wire_bytes", "hops"]).dropna(axis=1, how="all")
    print(shown.round(2).to_string(index=False, na_rep="-", float_format="{:.10g}".format))
    for row in table[~table.correct].itertuples():
        print(f"# {row.contender} is wrong: {row.note}")
    for name, reason in table.attrs["skipped"].items():
        print(f"# {name} was left out: {reason}")
    raise typer.Exit(0 if table.correct.all() else 1)
