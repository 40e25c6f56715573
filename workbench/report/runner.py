"""Runs notebooks side by side: a Jupyter kernel for each, and a thread that waits for it."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.manager import AsyncKernelManager

_CELL_SECONDS = 1800
_GRACE_SECONDS = 5  # for an interrupted kernel to clean up, before it is killed


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def uninterrupted() -> Iterator[None]:
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    # Not SIG_IGN, which a kernel that starts meanwhile would inherit.
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Runner:
    """Starts notebooks in the order given, `jobs` at a time. Leaving it stops what still runs."""

    def __init__(self, jobs: int) -> None:
        self._pool = ThreadPoolExecutor(jobs)
        self._runs: list[Future[str]] = []
        self._kernels: list[Any] = []
        # Or torch would start a thread for each core in every kernel.
        self._share = {"OMP_NUM_THREADS": str(max(1, core_count() // jobs))} if jobs > 1 else {}
        logging.getLogger("papermill").setLevel(logging.ERROR)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            self._pool.shutdown(wait=False, cancel_futures=True)
            started = [run for run in self._runs if not run.cancelled()]
            deadline = time.monotonic() + _GRACE_SECONDS
            # Again and again: a kernel that is starting, or between two cells, misses a signal.
            while not all(run.done() for run in started):
                number = signal.SIGINT if time.monotonic() < deadline else signal.SIGKILL
                for kernel in list(self._kernels):
                    with suppress(RuntimeError, OSError):  # it has not started, or has ended
                        asyncio.run(kernel.signal_kernel(number))
                wait(started, timeout=1)

    def start(
        self,
        notebook: Any,
        parameters: Mapping[str, Any],
        executed: Path,
        variables: Mapping[str, str],
    ) -> Future[str]:
        """The result is the notebook's error, or "". Its kernel's environment has `variables`."""
        run = self._pool.submit(self._execute, notebook, parameters, executed, variables)
        self._runs.append(run)
        return run

    def _execute(
        self,
        notebook: Any,
        parameters: Mapping[str, Any],
        executed: Path,
        variables: Mapping[str, str],
    ) -> str:
        kernels, environment = self._kernels, {**self._share, **os.environ, **variables}

        class Manager(AsyncKernelManager):  # papermill has no other way to a kernel's process
            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                kernels.append(self)
                await super().start_kernel(**options, env=environment)

        nbformat.write(notebook, executed)
        try:
            papermill.execute_notebook(
                notebook,
                # papermill fills {fields} in paths
                str(executed).replace("{", "{{").replace("}", "}}"),
                dict(parameters),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,
                execution_timeout=_CELL_SECONDS,
                extra_arguments=["--log-level=ERROR", "--HistoryManager.enabled=False"],
                kernel_manager_class=Manager,
            )
        except papermill.PapermillExecutionError as failure:
            if failure.ename == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            return f"{failure.ename}: {failure.evalue}"
        except (RuntimeError, TimeoutError) as failure:  # its kernel died, or a cell never ended
            return f"{type(failure).__name__}: {failure}"
        return ""
