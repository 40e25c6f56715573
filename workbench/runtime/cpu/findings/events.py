"""The few synchronising steps around a race (kernels/emulator/tracker/events.cpp)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from workbench.runtime.cpu.findings.races import HOST_THREAD, Access, Race
from workbench.runtime.cpu.lines import Line
from workbench.runtime.cpu.symbols import Queued

END = "end of launch"
_BETWEEN, _OUTSIDE, _WITHOUT_RACE = 4, 2, 6  # how many are kept, of each side
_ACTIONS = {
    "griddepcontrol.wait": "PDL wait",
    "griddepcontrol": "PDL trigger",
    "bar.warp": "warp barrier",
    "bar": "barrier",
    "mbarrier.t": "wait",
    "mbarrier": "signal",
    "fence.proxy": "proxy fence",
    "fence": "fence",
    "membar": "fence",
    "cp.": "wait for copies",
    "st": "signal",
    "red": "signal",
    "multimem.st": "signal",
    "multimem.red": "signal",
    "atom": "atomic",
}


@dataclass(frozen=True)
class Activity:
    """One line's step in one of the columns of a picture. Steps are in the order of `first`."""

    rank: int
    call: int
    line: Line
    action: str
    peers: tuple[int, ...]
    first: int
    last: int
    column: int
    heading: str
    detail: str  # the instruction, or the launch that ends
    races: bool = False

    @property
    def label(self) -> str:
        if self.action == END:
            return f"end of {self.detail}"
        to = f" to {', '.join(map(str, self.peers))}" if self.peers else ""
        return f"{self.action.upper() if self.races else self.action}{to} ({self.line})"


def activity_in(lists: Any, launches: list[Queued], races: Sequence[Race]) -> list[Activity]:
    """What lies between the first race's accesses matters most: that should have ordered them."""
    racing = [access for race in races[:1] for access in (race.earlier, race.later)]
    shown: list[Activity] = []
    for column, events in enumerate(lists):
        if not racing:
            queued = launches[events[-1]["launch"]]
            heading = f"{queued.unit} {queued.rank}"
            shown += _steps(events, launches, column, heading)[-_WITHOUT_RACE:]
            continue
        access = racing[column]
        heading = access.where + (f", block {access.block}" if access.instruction else "")
        if access.during and racing[0].call != racing[1].call and access.instruction:
            heading += f", {access.during.rpartition(', ')[2]}"
        earlier = [event for event in events if event["step"] < access.step]
        later = [event for event in events if event["step"] >= access.step]
        before, after = (_steps(part, launches, column, heading) for part in (earlier, later))
        most_before, most_after = (_BETWEEN, _OUTSIDE) if column else (_OUTSIDE, _BETWEEN)
        shown += [*before[-most_before:], _racing(access, column, heading), *after[:most_after]]
    # Two threads of one block have steps in common.
    once = {(each.races and each.column, each.first, each.action): each for each in reversed(shown)}
    return sorted(once.values(), key=lambda each: each.first)


def _racing(access: Access, column: int, heading: str) -> Activity:
    action, when = "write" if access.writes else "read", (access.step, access.step)
    about = access.rank, access.call, access.line, action, ()
    return Activity(*about, *when, column, heading, access.instruction, True)


def _steps(events: Any, launches: list[Queued], column: int, heading: str) -> list[Activity]:
    """Events in a row of one line and kind are one step."""

    def kind(event: Any) -> tuple[Queued, Line, str]:
        queued = launches[event["launch"]]
        if not event["pc"]:
            return queued, Line("", 0, ""), END
        opcode = queued.program.opcode(event["pc"])
        named = (action for start, action in _ACTIONS.items() if opcode.startswith(start))
        return queued, queued.line(event["pc"]), next(named, "wait" if event["polls"] else "load")

    steps = []
    for (queued, line, action), group in groupby(events, kind):
        same = list(group)
        peers = tuple(peer for peer in range(64) if any(each["peers"] >> peer & 1 for each in same))
        detail = queued.during if action == END else queued.program.opcode(same[-1]["pc"])
        call = HOST_THREAD if queued.number is None else queued.number
        when = same[-1]["step"], same[-1]["step"]
        steps.append(
            Activity(queued.rank, call, line, action, peers, *when, column, heading, detail)
        )
    return steps
