"""Turns what callers pass into one tensor for each local rank, or says what is wrong with it."""

import contextlib
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from workbench.runtime.errors import InvalidArgument, Unimplemented

# A list over the local ranks, or a bare tensor where there is one; any DLPack array will do.
Tensors = Any
FLOAT_MAX = torch.finfo(torch.float32).max
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
EIGHT_BITS = (torch.int8, torch.float8_e4m3fn)


class Ranks(Protocol):
    """A world or a group."""

    devices: list[torch.device]  # of the local ranks


class Address(int):
    """Where a tensor lies, without the tensor. `nbytes` is its extent."""

    nbytes: int

    def data_ptr(self) -> int:
        return self


def address_of(tensor: Tensor) -> Address:
    address = Address(tensor.data_ptr())
    address.nbytes = extent(tensor)
    return address


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not hasattr(value, "__dlpack__"):
        raise InvalidArgument(f"{name} is a {type(value).__name__}, not a tensor.")
    try:
        return torch.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} cannot be shared through DLPack: {error}") from error


def extent(tensor: Tensor | Address) -> int:
    """The bytes from a tensor's first element to the end of its last, with any padding."""
    if isinstance(tensor, Address) or tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def per_rank(
    group: Ranks, name: str, value: Tensors, *, shared: bool = False, strided: bool = False
) -> list[Tensor]:
    """`value` as tensors on the ranks' devices, contiguous unless they may be `strided`.

    If `shared`, one may serve all.
    """
    devices = group.devices
    if not isinstance(value, list):
        if isinstance(value, tuple) or not (shared or len(devices) == 1):
            raise InvalidArgument(
                f"{name} must be a list with a tensor for each of the {len(devices)} local ranks, "
                f"not a {type(value).__name__}."
            )
        tensor = as_tensor(name, value)
        copies = tensor.device in devices  # a shared weight follows ranks onto other GPUs
        value = [tensor.to(device) if copies else tensor for device in devices]
    if len(value) != len(devices):
        raise InvalidArgument(
            f"{name} has {len(value)} tensors, but there are {len(devices)} local ranks."
        )
    tensors = []
    for index, (item, device) in enumerate(zip(value, devices, strict=True)):
        tensor = item if isinstance(item, Tensor) else as_tensor(f"{name}[{index}]", item)
        if tensor.device != device:
            raise InvalidArgument(
                f"{name}[{index}] is on {tensor.device}, but its rank is on {device}."
            )
        if tensor.layout != torch.strided or not (strided or tensor.is_contiguous()):
            raise InvalidArgument(f"{name}[{index}] is not contiguous; call .contiguous() on it.")
        # torch resolves these bits before it calls a custom op.
        if not is_dynamo_compiling() and (tensor.is_neg() or tensor.is_conj()):
            raise unresolved(f"{name}[{index}]", tensor)
        tensors.append(tensor)
    return tensors


def unresolved(name: str, tensor: Tensor) -> InvalidArgument:
    """torch applies these bits when it reads a tensor, and a kernel sees only the memory."""
    bit, method = ("negative", "neg") if tensor.is_neg() else ("conjugate", "conj")
    return InvalidArgument(f"{name} has torch's {bit} bit set; call .resolve_{method}() on it.")


def require_like(
    name: str, tensors: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
) -> None:
    shape = tuple(shape)
    for index, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise InvalidArgument(
                f"{name}[{index}] has shape {list(tensor.shape)}; expected {list(shape)}."
            )
        if tensor.dtype != dtype:
            raise InvalidArgument(f"{name}[{index}] has dtype {tensor.dtype}; expected {dtype}.")


def uniform(group: Ranks, name: str, value: Tensors, *, shared: bool = False) -> list[Tensor]:
    """Like `per_rank`, for tensors that have one shape and dtype on all ranks."""
    tensors = per_rank(group, name, value, shared=shared)
    require_like(name, tensors, tensors[0].shape, tensors[0].dtype)
    return tensors


def output(
    group: Ranks,
    name: str,
    value: Tensors | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    strided: bool = False,
) -> list[Tensor]:
    if value is None:
        return [torch.empty(shape, dtype=dtype, device=device) for device in group.devices]
    tensors = per_rank(group, name, value, strided=strided)
    require_like(name, tensors, shape, dtype)
    return tensors


def like_input(tensors: Sequence[Any], given: Tensors) -> Tensors:
    """Who passes a bare tensor gets a bare one back."""
    return tensors if isinstance(given, list) else tensors[0]


def require_apart(
    outputs: Mapping[str, Sequence[Tensor] | None],
    inputs: Mapping[str, Sequence[Tensor] | None],
    in_place: Sequence[str] = (),
) -> None:
    """Refuse outputs that overlap anything but exactly the rank's own `in_place` input."""
    spans = sorted(
        (tensor.data_ptr(), tensor.nbytes, name in outputs, name, index)
        for name, tensors in (*outputs.items(), *inputs.items())
        for index, tensor in enumerate(tensors or ())
        if tensor.numel()
    )
    for position, (start, nbytes, written, name, index) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            other_start, other_nbytes, other_written, other, other_index = spans[later]
            if other_start >= start + nbytes:
                break
            same = (start, nbytes, index) == (other_start, other_nbytes, other_index)
            if (written or other_written) and not (same and name in in_place):
                raise InvalidArgument(f"{other}[{other_index}] overlaps {name}[{index}] in memory.")


def require_integer(name: str, value: object, least: int, most: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)  # type: ignore[arg-type]
        if not isinstance(value, bool) and least <= number and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise InvalidArgument(f"{name} must be a whole number {allowed}, not {value!r}.")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidArgument(f"{name} must be one of {listed}, not {value!r}.")


def norm_weight(group: Ranks, weight: Tensors, hidden: int, dtype: torch.dtype) -> list[Tensor]:
    """[hidden] for each rank, in `dtype` or float32. One tensor may serve all ranks."""
    weights = per_rank(group, "weight", weight, shared=True)
    is_wide = weights[0].dtype == torch.float32
    require_like("weight", weights, [hidden], torch.float32 if is_wide else dtype)
    return weights


def require_implemented(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise Unimplemented(f"{name} is {value!r}, which is not implemented; there are {listed}.")


def require_number(name: str, value: Any, least: float = -math.inf) -> float:
    is_number = isinstance(value, Real)
    if not is_number or not max(least, -FLOAT_MAX) <= value <= FLOAT_MAX:
        bound = "" if least == -math.inf else f" of at least {least:g}"
        raise InvalidArgument(f"{name} must be a finite float32{bound}, not {value!r}.")
    return float(value)


def require_shape(name: str, value: object, *shape: int | str) -> Tensor:
    """A tensor of this shape. A word stands for any size."""
    tensor = as_tensor(name, value)
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or any(isinstance(n, int) and n != size for size, n in sizes):
        wanted = ", ".join(map(str, shape))
        raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; expected [{wanted}].")
    return tensor
