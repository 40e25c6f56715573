"""The race tracker's report, in the user's terms."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.runtime.cpu.symbols import Line, Queued, look_up

_FIRST_FLAG = 8 * 176  # below it are the epoch and the greetings (kernels/device/call.cuh)


@dataclass(frozen=True)
class Access:
    rank: int
    call: int
    block: int
    thread: int
    writes: bool
    line: Line
    step: int

    def __str__(self) -> str:
        return (
            f"{'write' if self.writes else 'read '} by rank {self.rank} in call {self.call} "
            f"(block {self.block}, thread {self.thread}) at {self.line}\n      {self.line.text}"
        )


@dataclass(frozen=True)
class Race:
    """Two accesses to the same bytes, at least one a write, that nothing orders."""

    earlier: Access
    later: Access
    where: str

    @property
    def lacking(self) -> str:
        first, second = self.earlier, self.later
        if first.rank == second.rank and first.call == second.call:
            if first.block == second.block:
                return "They are in one block, with no __syncthreads() between them."
            return "They are in different blocks, which a launch does not order."
        if first.call != second.call:
            old, new = sorted((first, second), key=lambda access: access.call)
            return (
                f"The buffer is reused too early: nothing tells rank {new.rank} that rank "
                f"{old.rank} is done with call {old.call}. comm.buffer() alternates between calls."
            )
        if first.writes == second.writes:
            return f"No signal and wait orders the writes of ranks {first.rank} and {second.rank}."
        writer, reader = (first.rank, second.rank) if first.writes else (second.rank, first.rank)
        return (
            f"If the read should see this write, rank {writer} must signal after it (or fence, "
            f"then raise a flag) and rank {reader} must wait for that.\n"
            f"  If it should see older data, rank {writer} reuses the place too early: take "
            f"another, or wait for rank {reader}."
        )

    def __str__(self) -> str:
        return f"Race on {self.where}:\n  {self.earlier}\n  {self.later}\n  {self.lacking}"


@dataclass(frozen=True)
class Activity:
    """From when to when one source line of one rank's call touched symmetric memory."""

    rank: int
    call: int
    line: Line
    action: str  # put, signal, wait, read or write
    peers: tuple[int, ...]
    first: int
    last: int


def interpret(report: Any, launches: list[Queued]) -> tuple[list[Race], list[Activity]]:
    sides = [race[side] for race in report["races"] for side in ("earlier", "later")]
    codes: dict[Path, set[int]] = defaultdict(set)
    for found in sides + report["activity"]:
        codes[launches[found["launch"]].library].add(found["code"])
    for library, wanted in codes.items():
        look_up(library, wanted)
    races: dict[frozenset[Line], Race] = {}
    for race in (_race(found, launches) for found in report["races"]):
        races.setdefault(frozenset((race.earlier.line, race.later.line)), race)
    return list(races.values()), _activity(report["activity"], launches)


def _access(found: Any, launches: list[Queued]) -> Access:
    queued = launches[found["launch"]]
    block, thread = divmod(found["thread"], queued.call.plan.variant.threads)
    line = queued.line(found["code"])
    return Access(
        queued.rank, queued.number, block, thread, bool(found["writes"]), line, found["step"]
    )


def _race(found: Any, launches: list[Queued]) -> Race:
    owner, nbytes = found["owner"], found["bytes"]
    where = f"{nbytes} bytes of shared memory on rank {owner}"
    if place := launches[found["later"]["launch"]].place(found["address"], owner):
        where = f"bytes {place[1]} to {place[1] + nbytes - 1} of `{place[0]}` on rank {owner}"
    return Race(_access(found["earlier"], launches), _access(found["later"], launches), where)


def _activity(spans: list[Any], launches: list[Queued]) -> list[Activity]:
    merged: dict[tuple[int, int, Line, str], list[Any]] = defaultdict(list)
    for span in spans:
        queued = launches[span["launch"]]
        offset = span["address"] - queued.call.header.bases[span["owner"]]
        if 0 <= offset < _FIRST_FLAG:
            continue
        if 0 <= offset < queued.call.header.nbytes:
            action = "signal" if span["writes"] else "wait"
        else:
            action = (
                "put" if span["owner"] != queued.rank else "write" if span["writes"] else "read"
            )
        merged[queued.rank, queued.number, queued.line(span["code"]), action].append(span)
    activity = [
        Activity(
            rank,
            call,
            line,
            action,
            tuple(sorted({span["owner"] for span in same} - {rank})),
            min(span["first"] for span in same),
            max(span["last"] for span in same),
        )
        for (rank, call, line, action), same in merged.items()
    ]
    return sorted(activity, key=lambda each: (each.rank, each.first))
