"""Loads: how often each expert of each layer was chosen."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.runtime.errors import InvalidArgument

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

MAX_EXPERTS = 4096
MAX_LAYERS = 4096


def as_numbers(name: str, value: Any) -> Floats:
    """A tensor, an array or nested lists, as float64."""
    if isinstance(value, torch.Tensor) and not value.is_complex():
        return np.asarray(value.detach().cpu().to_dense().double().numpy())
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_numbers(name, each) for each in value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgument(f"{name} is ragged: {_first_ragged(value)}.") from None
    if array.dtype.kind not in "iuf":
        raise InvalidArgument(f"{name} must hold only real numbers, not text, null or true/false.")
    return array.astype(np.float64)


def _first_ragged(rows: Any, path: str = "") -> str:
    lengths = [len(row) if isinstance(row, list | tuple | np.ndarray) else 0 for row in rows]
    for index, length in enumerate(lengths):
        if length != lengths[0]:
            return f"{path}[{index}] has {length} entries, and {path}[0] has {lengths[0]}"
    for index, row in enumerate(rows):
        try:
            np.asarray(row)
        except ValueError:
            return _first_ragged(row, f"{path}[{index}]") if len(path) < 32 else "it is too deep"
    return "its parts differ in shape"


def as_workloads(value: Any, name: str = "loads") -> Floats:
    """Checked loads as [workloads, layers, experts]. Leading dimensions may be left out."""
    array = as_numbers(name, value)
    if not 1 <= array.ndim <= 3 or array.size == 0:
        raise InvalidArgument(
            f"{name} has shape {list(array.shape)}; expected [layers, experts] or "
            "[workloads, layers, experts], with at least one of each."
        )
    loads = array.reshape((1,) * (3 - array.ndim) + array.shape)
    if loads.shape[1] > MAX_LAYERS or loads.shape[2] > MAX_EXPERTS:
        raise InvalidArgument(
            f"{name} has {loads.shape[1]} layers of {loads.shape[2]} experts, and the limits are "
            f"{MAX_LAYERS} and {MAX_EXPERTS}."
        )
    faults = {"NaN": np.isnan(loads), "negative": loads < 0, "infinite or absurd": loads > 1e30}
    for cause, wrong in faults.items():
        if wrong.any():
            part, layer, expert = np.argwhere(wrong)[0]
            raise InvalidArgument(
                f"{name}: the count of layer {layer}, expert {expert}"
                f"{f' in part {part}' if len(loads) > 1 else ''} is {cause} "
                f"({loads[part, layer, expert]:g})."
            )
    return loads


def fractions(loads: Floats) -> Floats:
    """Each row over its sum. A row of zeros stays zero."""
    totals = loads.sum(-1, keepdims=True)
    return loads / np.where(totals > 0, totals, 1)
