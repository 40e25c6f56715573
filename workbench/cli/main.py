"""The commands, and what becomes of their errors. Each imports what it needs when it runs."""

import sys

import typer

from workbench.cli.bench import bench
from workbench.cli.check import check
from workbench.cli.doctor import doctor
from workbench.cli.notebooks import lab, report
from workbench.runtime.errors import InvalidArgument, WorkbenchError

app = typer.Typer(
    help="A workbench for the GPU kernels of multi-GPU LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_PASSES_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(context_settings=_PASSES_ON)(report)
app.command(context_settings=_PASSES_ON)(lab)
app.command(context_settings=_PASSES_ON)(bench)
app.command(context_settings=_PASSES_ON)(check)
app.command()(doctor)


def main() -> None:
    try:
        app(prog_name="workbench")
    except WorkbenchError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgument) else 1)
