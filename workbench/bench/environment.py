"""Says where, when and with which code a table was measured."""

import datetime
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import pandas as pd
import torch

from workbench.experiments.peers.wheels import FLASHINFER, SGLANG
from workbench.formats.results import to_table
from workbench.runtime.files import digest
from workbench.runtime.groups.tuning import current_checksum


def describe_environment(kernels: Mapping[str, str]) -> dict[str, Any]:
    """`kernels` has the code hashes of those that were timed."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("collective-workbench", "cupy-cuda12x", "cupy-cuda13x"):
        for found in metadata.distributions(name=name):
            versions[name] = found.version
    if torch.cuda.is_available():
        versions["cuda"] = str(torch.version.cuda)
        for name, wheel in {"flashinfer": FLASHINFER, "sglang": SGLANG}.items():
            if wheel.folder.is_dir():
                versions[name] = wheel.version
    return {
        "date": datetime.date.today().isoformat(),
        "versions": versions,
        "kernels": dict(sorted(kernels.items())),
        "kernel_source_hash": digest(sorted(kernels.values())),
        "tuning": current_checksum(),
    }


def measured_table(
    rows: Sequence[Mapping[str, Any]], skipped: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """Rows that were measured just now, with the environment and who could not run."""
    kernels = {name: code for row in rows for name, code in row.get("kernels", {}).items()}
    table = to_table(rows).drop(columns="kernels", errors="ignore")
    table.attrs = {"environment": describe_environment(kernels), "skipped": dict(skipped or {})}
    return table
