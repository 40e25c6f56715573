"""Checks options. One that we do not have is `Unimplemented`; a malformed one is invalid."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.groups.group import Group
from workbench.runtime.tensors import FLOATS, Tensors, require_implemented, require_shape

TORCH_FLOATS = (*FLOATS, torch.float64)  # for the operations that run on torch's kernels

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Each = TypeVar("Each")


def known_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes an unknown keyword `Unimplemented`, with the ones that there are."""
    parameters = inspect.signature(function).parameters
    known = list(parameters)
    options = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]

    @wraps(function)
    def checked(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        if unknown := [name for name in named if name not in known]:
            raise Unimplemented(
                f"{function.__qualname__.removesuffix('.__init__')} has no option "
                f"{min(unknown)!r}; it has {', '.join(options) or 'none'}."
            )
        return function(*arguments, **named)

    return checked


def float_rows(group: Group, name: str, value: Tensors) -> list[Tensor]:
    """Floats with a last dimension that is not empty, alike on all ranks."""
    rows = tensors.uniform(group, name, value)
    require_implemented(f"{name}'s dtype", rows[0].dtype, FLOATS)
    if rows[0].dim() == 0 or not 0 < rows[0].shape[-1] < 2**30:
        raise InvalidArgument(
            f"{name} has shape {list(rows[0].shape)}; rows must have 1 to 2^30 elements."
        )
    return rows


def like_rows(group: Group, name: str, value: Tensors, x: Tensor) -> list[Tensor] | None:
    if value is None:
        return None
    rows = tensors.per_rank(group, name, value)
    tensors.require_like(name, rows, x.shape, x.dtype)
    return rows


def vector(group: Group, name: str, value: Tensors, width: int) -> list[Tensor] | None:
    """A float for each column, of any float dtype. One tensor may serve all ranks."""
    if value is None:
        return None
    vectors = tensors.uniform(group, name, value, shared=True)
    require_implemented(f"{name}'s dtype", vectors[0].dtype, FLOATS)
    require_shape(name, vectors[0], width)
    return vectors


def whole_numbers(name: str, values: object, count: int | None = None) -> list[int]:
    """A list, tuple or array of numbers from 0 up, on the host."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range) or count not in (None, len(listed)):
        raise InvalidArgument(f"{name} must be a list of {count or 'whole'} numbers.")
    return [tensors.require_integer(name, each, 0, 2**31 - 1) for each in listed]


def for_ranks(group: Group, name: str, value: Any, kind: type[Each]) -> list[Each]:
    """A list with one `kind` for each local rank. A bare one serves all."""
    values = value if isinstance(value, list) else [value] * len(group.devices)
    if len(values) != len(group.devices) or not all(isinstance(each, kind) for each in values):
        raise InvalidArgument(
            f"{name} must be a list with a {kind.__name__} for each of the {len(group.devices)} "
            "local ranks."
        )
    return values
