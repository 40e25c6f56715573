"""`workbench report` and `workbench lab`."""

import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from workbench.cli import arguments


def report(
    context: typer.Context,
    file: Annotated[Path | None, typer.Option("-f", help="A YAML file of parameters.")] = None,
    out: Annotated[Path, typer.Option(help="The report's folder.")] = Path("reports/latest"),
    jobs: Annotated[
        int | None,
        typer.Option(help="Notebooks to run at once. By default one a core, or 1 on a GPU."),
    ] = None,
) -> None:
    """Run notebooks through papermill and write an HTML report.

    workbench report [NAME ...] [-p KEY VALUE] ... runs the notebooks NAME, by default all.
    --KEY VALUE is short for -p KEY VALUE, as in --devices 0,1,2,3 or --backend cpu.
    """
    from workbench.report.build import build_report, read_parameters

    names, parameters = arguments.split(context.args)
    parameters = (read_parameters(file) if file else {}) | parameters
    pages = build_report(names, parameters, out, jobs=jobs)
    for page in pages:
        print(f"{page.name}: {'FAILED. ' + page.error if page.error else 'passed'}")
        if page.caveat:
            print(f"  {page.caveat}")
    print(out / "index.html")
    raise typer.Exit(int(any(page.error for page in pages)))


def lab(context: typer.Context) -> None:
    """Open JupyterLab on the notebooks, at start_here. Other options go to JupyterLab.

    An installed package first copies them to this folder, and overwrites nothing.
    """
    from workbench.report.notebooks import FIRST, notebooks_to_edit, own_kernel, saving_widgets

    folder = notebooks_to_edit(Path.cwd())
    command = [sys.executable, "-m", "jupyterlab", *context.args]
    if not any(
        re.search("[-_]dir|default_url", word) or Path(word).is_dir() for word in context.args
    ):
        command.append(f"--LabApp.default_url=/lab/tree/{FIRST}.ipynb")
    with own_kernel(), saving_widgets(), subprocess.Popen(command, cwd=folder) as server:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # JupyterLab asks whether to stop
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    raise typer.Exit(server.returncode)
