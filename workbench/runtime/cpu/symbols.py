"""Puts what the emulator reports in the user's terms: source lines and names of tensors."""

import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from workbench.runtime.backend import HostWork
from workbench.runtime.cpu.regions import Regions, Span
from workbench.runtime.launch import Call
from workbench.runtime.source import is_runtime_file

_HOST_VERBS = "host/thread.h"
_FRAMES: dict[tuple[Path, int], list[tuple[str, int]]] = {}


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.number}" if self.number else "an unknown line"


class Queued(ABC):
    """Something that the emulator runs."""

    operation: str
    rank: int
    threads: int  # in a block
    isolated: bool
    library: Path
    regions: Regions
    number: int | None = None  # of the call, in its world; a host thread has none

    @abstractmethod
    def line_text(self, file: str, number: int) -> str: ...

    @abstractmethod
    def spans(self, owner: int) -> list[Span]: ...

    def line(self, code: int) -> Line:
        """The innermost line outside the verbs that the instruction at `code` belongs to."""
        look_up(self.library, [code])
        frames = _FRAMES[self.library, code]
        own = [each for each in frames if not is_runtime_file(each[0]) and each[0] != _HOST_VERBS]
        file, number = (own or frames or [("", 0)])[0]
        return Line(file, number, self.line_text(file, number))

    def place(self, address: int, owner: int) -> tuple[str, int] | None:
        """What `address` is in or just outside of, and its offset from the start of that."""
        distances = [
            (max(start - address, address - start - nbytes + 1, 0), name, start)
            for name, start, nbytes in (*self.spans(max(owner, 0)), *self.regions.spans())
        ]
        distance, name, start = min(distances, default=(65, "", 0))
        return (name, address - start) if distance <= 64 else None


class QueuedCall(Queued):
    """One rank's part of a call."""

    def __init__(
        self, call: Call, number: int, index: int, library: Path, regions: Regions
    ) -> None:
        plan = call.plan
        self.call, self.number, self.library, self.regions = call, number, library, regions
        self.operation, self.isolated = plan.operation, plan.isolated
        self.rank, self.threads = plan.group.world.ranks_here[index], plan.variant.threads
        self._index = index

    def line_text(self, file: str, number: int) -> str:
        return self.call.plan.variant.source.line_text(file, number)

    def spans(self, owner: int) -> list[Span]:
        call = self.call
        spans = [
            (name, tensor.data_ptr(), tensor.nbytes)
            for name, tensor in call.tensors(self._index).items()
        ]
        spans.append(("flags", call.header.bases[owner], call.header.nbytes))
        if call.registered is not None and owner != self.rank:
            spans.append(
                ("the registered output", call.registered.bases[owner], call.registered.nbytes)
            )
        if call.workspace is not None:
            base, half = call.workspace.bases[owner], call.workspace.nbytes // 2
            spans += [("buffer 0", base, half), ("buffer 1", base + half, half)]
        return spans


class QueuedThread(Queued):
    """A host thread."""

    threads = 1

    def __init__(self, work: HostWork, library: Path, regions: Regions) -> None:
        self._work, self.library, self.regions = work, library, regions
        self.operation, self.rank, self.isolated = work.file, work.rank, work.isolated

    def line_text(self, file: str, number: int) -> str:
        lines = self._work.text.splitlines() if file == self._work.file else []
        return lines[number - 1].strip() if 0 < number <= len(lines) else ""

    def spans(self, owner: int) -> list[Span]:
        return [
            (f"the thread's tensor {number}", tensor.data_ptr(), tensor.nbytes)
            for number, tensor in enumerate(self._work.tensors)
        ]


def look_up(library: Path, codes: Iterable[int]) -> None:
    """Resolve return addresses, many in one go. Without addr2line the lines stay unknown."""
    wanted = sorted({code for code in codes if (library, code) not in _FRAMES})
    _FRAMES.update({(library, code): [] for code in wanted})
    tool = shutil.which("addr2line") or shutil.which("llvm-addr2line")
    if not wanted or tool is None:
        return
    listing = subprocess.run(
        [tool, "-a", "-i", "-e", str(library)],
        input="\n".join(hex(max(code - 1, 0)) for code in wanted),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    ).stdout
    for code, frames in zip(wanted, re.split(r"(?m)^0x\w+$", listing)[1:], strict=False):
        found = re.findall(r"(?m)^(?:\./)*([^?\n]+):([1-9]\d*)", frames)
        _FRAMES[library, code] = [(file, int(number)) for file, number in found]
