"""Records a world's launches, so that part of a step can be replayed and timed alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from workbench.runtime.launch import Call
from workbench.runtime.world import World


@contextmanager
def recording(world: World) -> Iterator[list[Call]]:
    backend: Any = world.backend
    calls, submit = [], backend.submit

    def record(call: Call) -> None:
        calls.append(call)
        submit(call)

    backend.submit = record
    try:
        yield calls
    finally:
        del backend.submit


def replay(world: World, calls: Sequence[Call]) -> None:
    for call in calls:
        world.backend.submit(call)
