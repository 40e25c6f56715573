"""Puts what the emulator reports in the user's terms: source lines and names of tensors."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from workbench.runtime.launch import Call
from workbench.runtime.source import is_runtime_file

_FRAMES: dict[tuple[Path, int], list[tuple[str, int]]] = {}


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.number}" if self.number else "an unknown line"


@dataclass(frozen=True)
class Queued:
    """One rank's part of a call."""

    call: Call
    number: int  # of the call, in its world
    index: int  # among the local ranks
    library: Path

    @property
    def rank(self) -> int:
        return self.call.plan.group.world.ranks_here[self.index]

    def line(self, code: int) -> Line:
        """The innermost line outside the verbs that the instruction at `code` belongs to."""
        look_up(self.library, [code])
        frames = _FRAMES[self.library, code]
        source = self.call.plan.variant.source
        own = [frame for frame in frames if not is_runtime_file(frame[0])]
        file, number = (own or frames or [(source.file, 0)])[0]
        return Line(file, number, source.line_text(file, number))

    def place(self, address: int, owner: int) -> tuple[str, int] | None:
        """What `address` is in or just outside of, and its offset from the start of that."""
        call = self.call
        spans = [
            (name, tensor.data_ptr(), tensor.nbytes)
            for name, tensor in call.tensors(self.index).items()
        ]
        spans.append(("flags", call.header.bases[owner], call.header.nbytes))
        if call.registered is not None and owner != self.rank:
            spans.append(
                ("the registered output", call.registered.bases[owner], call.registered.nbytes)
            )
        if call.workspace is not None:
            base, half = call.workspace.bases[owner], call.workspace.nbytes // 2
            spans += [("buffer 0", base, half), ("buffer 1", base + half, half)]
        distance, name, start = min(
            (max(start - address, address - start - nbytes + 1, 0), name, start)
            for name, start, nbytes in spans
        )
        return (name, address - start) if distance <= 64 else None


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
