"""The benchmark kernels' calls. Each moves `x`, so that what was timed can be checked."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from workbench.onesided.clocks import MAX_ROUNDS
from workbench.onesided.port import Port
from workbench.onesided.transport import MAX_RINGS, MEMORIES
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.jit.builtin import enum_in, words_of
from workbench.runtime.launch.kernel import Kernel, builtin_or_edit
from workbench.runtime.tensors import (
    Tensors,
    ceil_div,
    output,
    require_choice,
    require_integer,
    uniform,
)

VERBS = words_of(enum_in("onesided/ping.cu", "Verb"))
_LEAST_SHARE = 16 << 10  # of a block that streams


@dataclass(frozen=True)
class Setup:
    """The switches of a benchmark. Without `entries`, a ring holds what may be in flight."""

    transport: str = "direct"
    sharing: str = "thread"
    skip_credit_check: bool = False
    source: str = "device"
    destination: str = "device"
    entries: int | None = None


class Grid(NamedTuple):
    """How a flood divides its bytes."""

    blocks: int
    threads: int
    by_block: bool  # whether a block is one producer, or each of its threads
    piece: int
    burst: int


class Rig:
    """A port and its two windows. A group keeps its last, since a port has threads of its own."""

    def __init__(self, group: Group, setup: Setup, nbytes: int, rings: int, **sizes: int) -> None:
        require_choice("source", setup.source, MEMORIES)
        require_choice("destination", setup.destination, MEMORIES)
        self.port = Port(
            group,
            transport=setup.transport,
            sharing=setup.sharing,
            skip_credit_check=setup.skip_credit_check,
            rings=rings,
            **sizes,
        )
        self.source = self.port.window(nbytes, memory=setup.source)
        self.destination = self.port.window(nbytes, memory=setup.destination)


_RIGS: dict[Group, tuple[Hashable, Rig]] = {}


def _rig(group: Group, key: Hashable, make: Callable[[], Rig]) -> Rig:
    if group in _RIGS and _RIGS[group][0] == key:
        return _RIGS[group][1]
    if group in _RIGS:
        _RIGS.pop(group)[1].port.close()
    else:
        group.world.closers.append(lambda: _forget(group))
    _RIGS[group] = key, make()
    return _RIGS[group][1]


def _forget(group: Group) -> None:
    _RIGS.pop(group, None)


def _payload(group: Group, x: Tensors, out: Tensors | None) -> tuple[list[Tensor], list[Tensor]]:
    inputs = uniform(require_group(group), "x", x)
    return inputs, output(group, "out", out, inputs[0].shape, inputs[0].dtype)


def _entries(setup: Setup, in_flight: int) -> int:
    return setup.entries or max(1 << (in_flight - 1).bit_length(), 256)


def ping(
    group: Group,
    x: Tensors,
    *,
    verb: str,
    setup: Setup,
    rounds: int,
    out: Tensors | None = None,
    clocks: list[Tensor] | None = None,
    kernel: Kernel | None = None,
) -> list[Tensor]:
    """Ranks 2k and 2k + 1 repeat `verb`. A rank's result is what it received, or else zeros."""
    inputs, outputs = _payload(group, x, out)
    require_choice("verb", verb, VERBS)
    nbytes, rounds = inputs[0].nbytes, require_integer("rounds", rounds, 1, MAX_ROUNDS)
    make = partial(Rig, group, setup, nbytes, 1, entries=_entries(setup, 4))
    rig = _rig(group, (setup, nbytes, verb), make)
    arguments = rig.source, rig.destination, inputs, outputs, nbytes, VERBS.index(verb), rounds
    threads = min(group.budget().threads, 256)
    rig.port.launch(builtin_or_edit("ping", kernel), *arguments, clocks, threads=threads)
    return outputs


def streaming_grid(group: Group, nbytes: int, transport: str) -> Grid:
    """One put of `nbytes`. On `direct` the whole grid shares it; elsewhere it is one descriptor."""
    budget = group.budget()
    most = 2 * budget.multiprocessors if transport == "direct" else 1
    blocks = max(min(most, nbytes // _LEAST_SHARE), 1)
    piece = ceil_div(max(nbytes, 1), 512 * blocks) * 512
    return Grid(blocks, budget.threads, True, piece, 1)


def message_grid(group: Group, nbytes: int, producers: int, burst: int) -> Grid:
    """Each of `producers` threads puts `burst` messages of `nbytes`."""
    most = min(group.budget().threads, 128)
    threads = next(count for count in range(most, 0, -1) if producers % count == 0)
    return Grid(producers // threads, threads, False, nbytes, burst)


def flood(
    group: Group,
    x: Tensors,
    *,
    grid: Grid,
    setup: Setup,
    rounds: int,
    out: Tensors | None = None,
    clocks: list[Tensor] | None = None,
    kernel: Kernel | None = None,
) -> list[Tensor]:
    """Every rank puts `x` to the next, `rounds` times. A rank's result is the previous one's."""
    inputs, outputs = _payload(group, x, out)
    nbytes, rounds = inputs[0].nbytes, require_integer("rounds", rounds, 1, MAX_ROUNDS)
    chosen = builtin_or_edit("flood", kernel)
    producers = grid.blocks * (1 if grid.by_block else grid.threads)
    if producers * grid.burst * grid.piece < nbytes:
        raise InvalidArgument(f"{grid} does not cover {nbytes} bytes.")
    rings = {"thread": producers, "cta": grid.blocks}.get(setup.sharing, 1)
    if rings > MAX_RINGS:
        raise ResourceExhausted(f"That is {rings} rings, and a port has {MAX_RINGS} at most.")
    # A checked ring may fill; that is what the credits are for.
    in_flight = producers // rings * (grid.burst + 1) if setup.skip_credit_check else 1
    entries = _entries(setup, in_flight)
    make = partial(Rig, group, setup, nbytes, rings, entries=entries, signals=2 * grid.blocks)
    rig = _rig(group, (setup, nbytes, grid), make)
    rig.port.require_resident(chosen, grid.blocks, grid.threads)
    shape = nbytes, grid.piece, grid.burst, grid.by_block, rounds
    arguments = rig.source, rig.destination, inputs, outputs, *shape, clocks
    rig.port.launch(chosen, *arguments, blocks=grid.blocks, threads=grid.threads)
    return outputs
