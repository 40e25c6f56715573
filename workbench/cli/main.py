"""The commands. Each imports what it needs when it runs."""

import sys
from typing import Any

import typer
from typer.core import TyperCommand

from workbench.cli import balance, bench, check, compare, decode_step, doctor, export, notebooks
from workbench.cli.arguments import AFTER_DASHES
from workbench.runtime.errors import InvalidArgument, WorkbenchError

# For a command that reads the options which it does not declare from its context.
_UNDECLARED = {"allow_extra_args": True, "ignore_unknown_options": True}


class _Check(TyperCommand):
    """The words after `--` are a program's own, and the parser would mix them with ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[AFTER_DASHES] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


app = typer.Typer(
    help="A workbench for the GPU kernels of multi-GPU LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(balance.balance)
app.command(context_settings=_UNDECLARED)(bench.bench)
app.command(context_settings=_UNDECLARED, cls=_Check)(check.check)
app.command()(compare.compare)
app.command()(decode_step.decode_step)
app.command()(doctor.doctor)
app.command(context_settings=_UNDECLARED)(export.export)
app.command(context_settings=_UNDECLARED)(notebooks.report)
app.command(context_settings=_UNDECLARED)(notebooks.lab)


def main() -> None:
    try:
        app(prog_name="workbench")
    except WorkbenchError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgument) else 1)
