"""The race tracker's report, in the user's terms."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.runtime.backend import FIRST_FLAG_BYTE
from workbench.runtime.cpu.symbols import Line, Queued, QueuedCall, look_up

HOST_THREAD = -1  # in place of a call's number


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
        who = f"rank {self.rank} in call {self.call} (block {self.block}, thread {self.thread})"
        if self.call == HOST_THREAD:
            who = f"the host thread of rank {self.rank}"
        action = "write" if self.writes else "read "
        return f"{action} by {who} at {self.line}\n      {self.line.text}"


@dataclass(frozen=True)
class Race:
    """Two accesses to the same bytes, at least one a write, that nothing orders."""

    earlier: Access
    later: Access
    where: str

    @property
    def lacking(self) -> str:
        first, second = self.earlier, self.later
        if HOST_THREAD in (first.call, second.call):
            return "The first must come before a release, and the second after its acquire."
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
    block, thread = divmod(found["thread"], queued.threads)
    line = queued.line(found["code"])
    call = HOST_THREAD if queued.number is None else queued.number
    return Access(queued.rank, call, block, thread, bool(found["writes"]), line, found["step"])


def _race(found: Any, launches: list[Queued]) -> Race:
    owner, nbytes = found["owner"], found["bytes"]
    where = f"{nbytes} bytes of shared memory on rank {owner}"
    both = (launches[found[access]["launch"]] for access in ("later", "earlier"))
    if place := next(filter(None, (each.place(found["address"], owner) for each in both)), None):
        where = f"bytes {place[1]} to {place[1] + nbytes - 1} of `{place[0]}`"
        where += f" on rank {owner}" if owner >= 0 else ""
    return Race(_access(found["earlier"], launches), _access(found["later"], launches), where)


def _activity(spans: list[Any], launches: list[Queued]) -> list[Activity]:
    merged: dict[tuple[int, int, Line, str], list[Any]] = defaultdict(list)
    for span in spans:
        queued = launches[span["launch"]]
        if not isinstance(queued, QueuedCall) or queued.number is None or span["owner"] < 0:
            continue
        offset = span["address"] - queued.call.header.bases[span["owner"]]
        if 0 <= offset < FIRST_FLAG_BYTE:  # the epoch and the greetings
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
