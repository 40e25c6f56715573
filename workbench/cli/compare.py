"""`workbench compare`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from workbench.runtime.errors import InvalidArgument


def compare(
    a: Annotated[Path, typer.Argument(help="Stored results from before the change.")],
    b: Annotated[Path, typer.Argument(help="And from after it.")],
    threshold: Annotated[
        float | None, typer.Option(help="The least change that counts (0.06).")
    ] = None,
    contenders: Annotated[
        str | None, typer.Option(help="One name, or A's and B's with a comma between.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it, as .png, .svg or .pdf.")] = None,
    out: Annotated[Path | None, typer.Option(help="Store the table, as .csv.")] = None,
) -> None:
    """Say of each point whether B is faster than A, slower, or too close to tell.

    The exit status is 1 if a point is slower or has become wrong, and 2 if there is nothing to
    compare. Make the files with workbench bench --out.
    """
    from workbench.bench import compare as comparing
    from workbench.formats.results import as_csv, require_suffix
    from workbench.runtime.files import replacing, write_text
    from workbench.view.plots.style import where

    require_suffix(plot, ".png", ".svg", ".pdf")
    require_suffix(out, ".csv")
    threshold, pair = comparing.THRESHOLD if threshold is None else threshold, None
    if contenders is not None:
        first, _, second = (name.strip() for name in contenders.partition(","))
        pair = first, second or first
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # printed below
        table = comparing.compare(a, b, threshold=threshold, contenders=pair)

    for name, path, place in zip("AB", (a, b), table.attrs["places"], strict=True):
        print(f"# {name}: {path} ({where(*place)})")
    shown = table.drop(columns=[] if table.note.any() else "note").round(3)
    print(shown.to_string(index=False, na_rep="-", float_format="{:.10g}".format))
    print(f"# {comparing.summary(table)} The threshold is {threshold:.1%}.")
    for warning in table.attrs["warnings"]:
        print(f"Warning: {warning}", file=sys.stderr)
    try:
        if out is not None:
            write_text(out, as_csv(table))
        if plot is not None:
            from workbench.view.plots.comparison_plot import plot_comparison

            with replacing(plot) as draft:
                plot_comparison(table).savefig(draft, dpi=110)
    except OSError as error:
        raise InvalidArgument(f"Cannot write the plot or table: {error.strerror}.") from error
    raise typer.Exit(int(comparing.has_regressed(table)))
