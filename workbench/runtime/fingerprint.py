"""Loads the native code that recognises a repeated call (kernels/host/fingerprint.cpp)."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from workbench.runtime.cpu.compiler import build_host_program
from workbench.runtime.errors import CompileError
from workbench.runtime.source import read_kernel_file

_FILE = "host/fingerprint.cpp"

# Takes a call's arguments and options, and a list to which it adds each of their tensors once. Its
# result is equal for two calls if their values are, and their tensors' addresses, shapes, strides,
# dtypes and devices. It is empty if an argument is anything else.
Fingerprint = Callable[[tuple[Any, ...], dict[str, Any], list[Tensor]], tuple[Any, ...]]


@cache
def load(value_types: frozenset[type]) -> Fingerprint:
    """Without a C++ compiler no call is recognised, and each is checked in full."""
    try:
        library = build_host_program(_FILE, read_kernel_file(_FILE), emulated=False)
    except CompileError:
        return _unrecognised
    make = ctypes.PyDLL(str(library)).wb_fingerprint
    make.argtypes, make.restype = [ctypes.py_object] * 3, ctypes.py_object
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    return make(exchange, Tensor, value_types) or _unrecognised


def _unrecognised(*_: object) -> tuple[Any, ...]:
    return ()
