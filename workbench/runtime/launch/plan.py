"""From a problem to its launch: a `Config` is chosen, compiled into a `Plan`, and given arguments.

A chooser is a function from a `Share` and a problem to a `Config`. It sees no group or tensor,
and changes nothing. Each choice that is planned goes to the `workbench` logger, as a debug line.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor
from torch.autograd.graph import increment_version

from workbench.runtime.backend.call import Call, Settled, Window
from workbench.runtime.backend.interface import Budget
from workbench.runtime.errors import InvalidArgument, ResourceExhausted, Unimplemented
from workbench.runtime.groups.group import MAX_WORKSPACE_BYTES, Group
from workbench.runtime.groups.state import WorldState
from workbench.runtime.groups.tuning import Configuration
from workbench.runtime.jit import builtin
from workbench.runtime.jit.source import Define, Source
from workbench.runtime.jit.variant import Variant

Problem = TypeVar("Problem", bound=Hashable)
LAUNCHED: ContextVar[list[Call] | None] = ContextVar("launched", default=None)  # see recording
_ONLY_PLANNING = ContextVar("only planning", default=False)
_MAX_BLOCKS = 1 << 20  # the epoch counts leaving blocks in 20 bits
_LOG = logging.getLogger("workbench")


@dataclass(frozen=True)
class Config:
    kernel: str  # the built-in one
    rule: str  # why this one, and this grid
    blocks: int
    threads: int
    cluster: int = 1
    defines: Mapping[str, Define] = field(default_factory=dict)
    constants: Mapping[str, int] = field(default_factory=dict)  # its wb::Constant arguments
    numbers: Mapping[str, Any] = field(default_factory=dict)  # others that follow from the choice
    shared_bytes: int = 0
    list_words: int = 0  # room for the items of its wb::List arguments
    workspace: str = ""
    workspace_bytes: int = 0
    details: str = ""  # of the call; ranks that disagree on these get an error

    def __str__(self) -> str:
        return (
            f"{self.kernel}, {self.blocks} blocks of {self.threads} threads in clusters of "
            f"{self.cluster}, {self.shared_bytes} bytes of shared memory and "
            f"{self.workspace_bytes} of workspace: {self.rule}"
        )


class Share(NamedTuple):
    """All that a chooser may know of where it runs."""

    ranks: int
    budget: Budget
    staging_bytes: int  # the most that fenced steps may use
    multicast: bool = False
    processes: int = 1
    # How many blocks a rank has room for. With several processes, all must ask alike.
    resident: Callable[[Config], int] = lambda config: 1 << 20
    tuned: Callable[..., Configuration] = lambda operation, size, **shape: {}


class Edit(Hashable, Protocol):
    """A user's `Kernel`, which stands in for the built-in one that it is an edit of."""

    parsed: Source


@dataclass(eq=False)
class Plan(Settled):
    group: Group
    workspace_name: str
    numbers: dict[str, Any] = field(default_factory=dict)  # arguments that its configuration gave

    def __post_init__(self) -> None:
        super().__post_init__()
        parameters = self.variant.source.parameters
        self._names = [each.name for each in parameters]
        self._outputs = [each.name for each in parameters if each.is_output]

    def launch(
        self, *first: Any, registered: Window | None = None, only_reads: str = "", **named: Any
    ) -> None:
        """Arguments are bound as in a Python call, and constants are left out.

        Each is a list over the local ranks, or one number, tuple or None for them all. Tensors for
        pointers that are not const count as written, except that named `only_reads`.
        """
        group, world = self.group, self.group.world
        columns = {
            name: each if type(each) is list else [each] * len(group.devices)
            for name, each in self._bound(first, named).items()
        }
        delays = [world.delays.get(rank, 0.0) for rank in group.ranks_here]
        present = [index for index, delay in enumerate(delays) if delay != math.inf]
        windows, marks = (group.header, self.workspace(), registered), None
        if world.recording is not None:
            if len(present) < len(delays):
                raise InvalidArgument("A timeline cannot be recorded while a rank is withheld.")
            marks = world.recording.marks_for(
                self.operation, self.variant.source, self.blocks, group.ranks_here, group.devices
            )
        written = [
            tensor
            for name in self._outputs
            if name != only_reads
            for own in columns[name]
            for tensor in (own if isinstance(own, tuple) else (own,))
            if isinstance(tensor, Tensor)
        ]
        arguments, limits = list(columns.values()), (world.timeout, world.failures.address)
        self.submit(Call(self, arguments, *windows, present, delays, marks, *limits, written))

    def workspace(self) -> Window | None:
        nbytes = self.workspace_bytes
        return self.group.workspace(self.workspace_name, nbytes) if nbytes else None

    def submit(self, call: Call) -> None:
        world = self.group.world
        if (launched := LAUNCHED.get()) is not None:
            launched.append(call)
            if _ONLY_PLANNING.get():
                return
        increment_version(call.written)  # so that autograd refuses what it had saved of them
        world.backend.submit(call)
        if world.backend.name == "cpu":  # it has run, so there is no reason to raise later
            world.raise_if_failed()

    def _bound(self, first: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        names, settled = self._names, dict(self.variant.constants) | self.numbers
        given = settled | dict(zip(names, first, strict=False))
        if twice := named.keys() & given.keys():
            problem = f"got `{min(twice)}` twice"
        elif unknown := (given := given | named).keys() - names:
            problem = f"has no parameter `{min(unknown)}`"
        elif len(given) < len(names):
            problem = f"got nothing for `{min(names - given.keys())}`"
        elif len(first) > len(names):
            problem = f"got {len(first)} arguments"
        else:
            return {name: given[name] for name in names}
        raise InvalidArgument(f"{self.variant.source.name}({', '.join(names)}) {problem}.")


def planned(
    group: Group,
    choose: Callable[[Share, Problem], Config],
    problem: Problem,
    edit: Edit | None = None,
    operation: str = "",
) -> Plan:
    """The plan for what `choose` makes of `problem`. The group remembers it."""
    return group.planned(
        (choose, problem, edit, operation),
        lambda: plan_of(group, choose(share_of(group, edit), problem), edit, operation),
    )


def share_of(group: Group, edit: Edit | None = None) -> Share:
    return Share(
        group.size,
        group.budget(),
        group.staging_bytes(),
        group.multicasts,
        group.world.processes.size,
        lambda config: group.resident_blocks(variant_of(group, config, edit)),
        partial(group.world.tuning.choose, group),
    )


def variant_of(group: Group, config: Config, edit: Edit | None = None) -> Variant:
    is_edited = edit and builtin.original_of(edit.parsed) == config.kernel
    source = edit.parsed if edit and is_edited else builtin.source(config.kernel)
    built_with = config.defines, config.constants, config.shared_bytes, config.list_words
    return Variant.of(source, group.size, config.threads, config.cluster, *built_with)


def plan_of(group: Group, config: Config, edit: Edit | None = None, operation: str = "") -> Plan:
    variant, workspace = variant_of(group, config, edit), (config.workspace_bytes, config.workspace)
    plan = settle(group, variant, config.blocks, *workspace, operation, config.details)
    plan.numbers = dict(config.numbers)
    _LOG.debug("%s: %s", plan.operation, config)
    return plan


def settle(
    group: Group,
    variant: Variant,
    blocks: int,
    workspace_bytes: int,
    workspace: str,
    operation: str,
    details: str,
) -> Plan:
    """Compile it, and refuse a launch that cannot run."""
    world, source, operation = group.world, variant.source, operation or variant.source.name
    if blocks % variant.cluster:
        raise InvalidArgument(f"{blocks} blocks do not make clusters of {variant.cluster}.")
    if workspace_bytes > MAX_WORKSPACE_BYTES:
        raise ResourceExhausted(
            f"{operation} needs a buffer of {workspace_bytes // 2} bytes, and the limit is "
            f"{MAX_WORKSPACE_BYTES // 2}. Send the message in pieces."
        )
    if source.context != "alone" and not world.maps_memory:
        raise Unimplemented(f"{operation} needs ranks that can map each other's memory.")
    resident = min(group.resident_blocks(variant), _MAX_BLOCKS)
    if source.context != "alone" and blocks > resident:
        raise ResourceExhausted(
            f"{operation}: blocks that wait for each other must all be resident, and each "
            f"rank has room for {resident} of {variant.threads} threads, not {blocks}."
        )
    details = f"{details}{', ' if details else ''}{blocks} blocks of {variant.threads} threads"
    if group.size != world.size:
        details += f", in groups of {group.size} (ranks count within the group)"
    original = builtin.original_of(source)
    if original is None or source.digest != builtin.source(original).digest:
        workspace = source.digest  # what a user's kernel leaves there can upset no other kernel
    signature, sharers = world.failures.signature(operation, details), len(world.groups)
    return Plan(group, operation, signature, variant, blocks, workspace_bytes, sharers, workspace)


@contextmanager
def recording(world: WorldState, launch: bool = True) -> Iterator[list[Call]]:
    """Yields the world's launches in the block. Without `launch` they are noted, and not made."""
    calls: list[Call] = []
    token, planning = LAUNCHED.set(calls), _ONLY_PLANNING.set(not launch)
    try:
        yield calls
    finally:
        LAUNCHED.reset(token)
        _ONLY_PLANNING.reset(planning)
        calls[:] = [call for call in calls if call.failures == world.failures.address]


def replay(world: WorldState, calls: list[Call]) -> None:
    for call in calls:
        world.backend.submit(call)
