"""`workbench export`."""

from pathlib import Path
from typing import Annotated

import typer

from workbench.cli import arguments
from workbench.runtime.errors import InvalidArgument


def export(
    context: typer.Context,
    out: Annotated[Path, typer.Option("-o", "--out", help="The folder to write to.")],
    ranks: Annotated[int, typer.Option(help="How many ranks call it together.")],
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    ranks_per_gpu: Annotated[int, typer.Option(help="More than 1 to try it on one GPU.")] = 1,
    name: Annotated[str | None, typer.Option(help="Of the header and its namespace.")] = None,
) -> None:
    """Write an operation as one C++ header that needs nothing but CUDA, and an example.cu.

    \b
    workbench export all_reduce | all_reduce_rmsnorm --hidden H [--max-tokens N] [--algorithm A]
    workbench export helix_all_to_all | helix_reduce --dim D [--max-entries N]
    workbench export moe_exchange --hidden H --experts E --top-k K [--max-tokens N]

    --model gives the sizes of a built-in model or a config.json.
    """
    from workbench.exporting import api, recipes

    names, options = arguments.split(context.args)
    if len(names) != 1:
        raise InvalidArgument(f"Name one operation: {', '.join(recipes.BUILT_IN)}.")
    options |= {"ranks": ranks, "dtype": dtype, "ranks_per_gpu": ranks_per_gpu, "name": name}
    written = api.export(names[0], out, **options)
    print(f"Planned for {written.planned_for}.", written.header, written.example, sep="\n")
