"""Decides whether a contender's outputs are right."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.experiments.record import Expected

_FLOAT32_RELATIVE_ERROR = 1e-5


def first_difference(
    result: Any, expected: Mapping[str, Expected], tolerance: float | None
) -> str | None:
    """A sentence on where `result` is wrong, or None. See `Contender` for `tolerance`."""
    outputs = result if isinstance(result, tuple) else (result,)
    if len(outputs) != len(expected):
        return f"It returned {len(outputs)} results; expected {', '.join(expected)}."
    for output, (name, wanted) in zip(outputs, expected.items(), strict=True):
        tensors = output if isinstance(output, list) else [output]
        if len(tensors) != len(wanted.values) or not all(isinstance(t, Tensor) for t in tensors):
            return f"{name} is not a list of {len(wanted.values)} tensors."
        for index, (got, right) in enumerate(zip(tensors, wanted.values, strict=True)):
            if (got.shape, got.dtype) != (right.shape, wanted.dtype):
                return (
                    f"{name}[{index}] is {got.dtype} {list(got.shape)}; "
                    f"expected {wanted.dtype} {list(right.shape)}."
                )
            wrong = _wrong_elements(got.to(right.device), right, wanted, tolerance).flatten()
            if wrong.any():
                first = int(wrong.byte().argmax())
                return (
                    f"{name}[{index}] is wrong in {int(wrong.sum())} of {len(wrong)} elements; "
                    f"element {first} is {got.flatten()[first].item():g}, "
                    f"not {right.flatten()[first].item():g}."
                )
    return None


def _wrong_elements(
    got: Tensor, right: Tensor, wanted: Expected, tolerance: float | None
) -> Tensor:
    nearest = right.to(wanted.dtype)
    wrong = (got != nearest) & ~(got.isnan() & nearest.isnan())
    if wanted.slack:
        wrong &= ~((got.double() - right.double()).abs() <= wanted.slack)
    if not wanted.dtype.is_floating_point or not wanted.rounded or not wrong.any():
        return wrong
    limits = torch.finfo(wanted.dtype)
    size = right.double().abs().nan_to_num(0.0, 0.0)
    if tolerance is not None:
        allowed = tolerance * limits.eps * size.max()
    elif wanted.ulps == 0:
        return wrong
    elif wanted.dtype == torch.float32:
        allowed = _FLOAT32_RELATIVE_ERROR * size.clamp(min=limits.tiny)
    else:
        allowed = wanted.ulps * limits.eps * size.clamp(min=limits.tiny).log2().floor().exp2()
    return wrong & ~((got.double() - right.double()).abs() <= allowed)
