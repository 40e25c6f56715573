"""Runs a tool or a program so that neither it nor anything that it starts is left behind."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_DYING_SECONDS = 2


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """This process has them within the block, and so do those that it starts there."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def run(
    command: Sequence[str | Path], seconds: float, folder: str | None = None
) -> tuple[int, str]:
    """Its exit status and all that it printed. After `seconds`, `subprocess.TimeoutExpired`."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as child,
    ):
        try:
            child.wait(seconds)
        finally:
            # A killed process takes a moment to go, so wait until the group is empty.
            deadline = time.monotonic() + _DYING_SECONDS
            with suppress(ProcessLookupError):
                while time.monotonic() < deadline:
                    os.killpg(child.pid, signal.SIGKILL)
                    child.poll()
                    time.sleep(0.01)
        log.seek(0)
        return child.returncode, log.read().decode(errors="replace")
