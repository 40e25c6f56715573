"""The kernels that we ship, and what Python has to know of their source."""

import re
from enum import IntEnum
from functools import cache
from typing import Any

import torch

from workbench.runtime.files import KERNELS
from workbench.runtime.jit import aliases
from workbench.runtime.jit.source import Define, Source, only_code, read_kernel_file

# What stands in for an operation's defines where there is no call to take them from.
_USUAL_DEFINES: dict[str, Define] = {
    **dict.fromkeys("TWOX", torch.bfloat16),
    "A": torch.float32,
    "PACKS": 1,
    "IN_FLIGHT": 4,
    "TILES": 1,
    "WB_THREADS": 256,
    "WB_RESIDENT": 2,
}


@cache
def files() -> dict[str, str]:
    """By the kernel's name, which is its file's."""
    return {path.stem: path.relative_to(KERNELS).as_posix() for path in KERNELS.rglob("*.cu")}


def current_names() -> dict[str, str]:
    """For each name that a kernel has or had, the one that it has."""
    return {name: name for name in sorted(files())} | aliases.KERNEL_NAMES


@cache
def source(name: str) -> Source:
    return Source(read_kernel_file(files()[name]), None, files()[name], 1, {})


def original_of(edited: Source) -> str | None:
    """The built-in kernel that has the same name and parameters."""
    return _by_signature().get((edited.name, edited.parameters))


@cache
def _by_signature() -> dict[object, str]:
    return {(source(name).name, source(name).parameters): name for name in files()}


def usual_defines(name: str) -> dict[str, Define]:
    return _USUAL_DEFINES | ({"T": torch.int32} if files()[name].startswith("balance/") else {})


def enum_in(file: str, name: str) -> Any:
    """An enum of the kernels as an `IntEnum`, so that its numbers are written down once."""
    (listed,) = re.findall(
        rf"enum (?:class )?{name}\b[^{{]*\{{([^}}]*)", only_code(read_kernel_file(file))
    )
    numbers, number = {}, -1
    for member, given in re.findall(r"(\w+)(?: = (\d+))?", listed):
        numbers[member] = number = int(given) if given else number + 1
    return IntEnum(name, numbers)  # type: ignore[misc]


def words_of(enum: Any) -> tuple[str, ...]:
    """Its members as users spell them, in their order."""
    return tuple(member.name.lower() for member in enum)
