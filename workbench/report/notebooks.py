"""Finds the notebooks, and makes Jupyter run them in this very interpreter."""

import json
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nbformat

from workbench.runtime.children import environment
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import INSTALLED, NOTEBOOKS, read_text, replacing
from workbench.runtime.jit import nvcc
from workbench.view.article import assigned_names

FIRST = "start_here"


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Ours by name, or any by path. With no names, all of ours whose tools are here."""
    ours = {path.stem: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    found: dict[str, Path] = {}
    for name in names or sorted(filter(_can_run, ours), key=lambda stem: stem != FIRST):
        is_file = name.endswith(".ipynb") and Path(name).is_file()
        path = Path(name).resolve() if is_file else ours.get(name.removesuffix(".ipynb"))
        if path is None:
            raise InvalidArgument(f"There is no notebook {name!r}; there are {', '.join(ours)}.")
        if found.setdefault(path.stem, path) != path or path.stem == "index":
            raise InvalidArgument(f"Two pages would be named {path.stem}.html; rename {path}.")
    return list(found.values())


def _can_run(name: str) -> bool:
    if name == "check_your_kernel" and not (nvcc.find_nvcc() and find_spec("triton")):
        warnings.warn(
            f"{name} is left out, since it needs nvcc and Triton. In the project's folder, run "
            'pip install ".[nvcc,triton]".',
            stacklevel=3,
        )
        return False
    return True


def read_notebook(path: Path) -> Any:
    text = read_text(path, 256 << 20)
    try:
        return nbformat.reads(text, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InvalidArgument(f"{path} is not a notebook: {str(error)[:200]}") from None


def tagged(notebook: Any, tag: str) -> list[Any]:
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def parameter_names(notebook: Any) -> list[str]:
    try:
        return [
            name for cell in tagged(notebook, "parameters") for name in assigned_names(cell.source)
        ]
    except SyntaxError:
        return []  # running it will say what is wrong


def notebooks_to_edit(folder: Path) -> Path:
    """A checkout's own notebooks, or copies in `folder`. No file there is overwritten."""
    if not INSTALLED:
        return NOTEBOOKS
    for path in NOTEBOOKS.glob("*.ipynb"):
        if not os.path.lexists(folder / path.name):
            with replacing(folder / path.name) as draft:
                shutil.copyfile(path, draft)
    return folder


@contextmanager
def own_kernel() -> Iterator[None]:
    """Make `python3` mean this interpreter, whatever kernels the user has installed."""
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "kernels", "python3", "kernel.json")
        spec.parent.mkdir(parents=True)
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec.write_text(
            json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"})
        )
        paths = filter(None, [folder, os.environ.get("JUPYTER_PATH")])
        with environment({"JUPYTER_PATH": os.pathsep.join(paths)}):
            yield


@contextmanager
def saving_widgets() -> Iterator[None]:
    """Have JupyterLab store a notebook's panels with it, unless the user has set otherwise."""
    with tempfile.TemporaryDirectory() as folder:
        defaults = Path(folder, "labconfig", "default_setting_overrides.json")
        defaults.parent.mkdir()
        plugin = "@jupyter-widgets/jupyterlab-manager:plugin"
        defaults.write_text(json.dumps({plugin: {"saveState": True}}))
        paths = filter(None, [os.environ.get("JUPYTER_CONFIG_PATH"), folder])
        with environment({"JUPYTER_CONFIG_PATH": os.pathsep.join(paths)}):
            yield
