"""The native code that recognises a repeated call and launches it (kernels/host/shortcut.cpp)."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.runtime.cpu.compiler import build_extension
from workbench.runtime.errors import CompileError

_TO_DLPACK = "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor"


class Condition(NamedTuple):
    """It holds if `read(*arguments) == expected`. A `read` written in Python would be slow."""

    read: Callable[..., Any]
    arguments: tuple[Any, ...]
    expected: Any


class Shortcut(NamedTuple):
    """A call's one launch, to be made again for as long as the conditions hold."""

    conditions: tuple[Condition, ...]
    launch: bytes  # the address of a C function that gives 0 if it launched, and its 4 arguments
    result: tuple[Callable[[Any], Any], ...]  # steps from the call's tensors to its result
    keep_alive: tuple[object, ...]


def _nothing(*_: object) -> None:
    return None


# These take an operation, its arguments with a group first, and its options.
# The call's fingerprint and its tensors, each once; or None for anything but tensors and values.
# Two fingerprints are equal if the values are, and the addresses, shapes, strides, dtypes, devices.
fingerprint: Callable[..., tuple[bytes, list[Tensor]] | None] = _nothing
# Launches by the shortcut for that fingerprint in `group.shortcuts`, and gives the result; or None.
take: Callable[..., Any] = _nothing


@cache
def load(identified: frozenset[type]) -> None:
    """Values of the `identified` types count by their identity, and must be kept alive.

    Without a C++ compiler, or with a torch that is built otherwise, every call is checked in full.
    """
    global fingerprint, take
    try:
        make = ctypes.PyDLL(str(build_extension("host/shortcut.cpp"))).wb_functions
        library = next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"))
        to_dlpack = ctypes.CDLL(str(library))[_TO_DLPACK]
    except (CompileError, OSError, AttributeError, StopIteration):
        return
    python, pointer, sample = ctypes.py_object, ctypes.c_void_p, torch.empty(0, device="cpu")
    make.argtypes, make.restype = [python, python, pointer, pointer, python], python
    if functions := make(sample, Tensor, sample._cdata, to_dlpack, identified):
        fingerprint, take = functions
