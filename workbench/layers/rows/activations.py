"""Activations, plain and gated."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from workbench.layers import options
from workbench.layers.rows.launch import CHUNK, items_for, launch, team_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, ceil_div

Function = enum_in("layers/activation.cuh", "Function")
# Each with its torch form.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
_THREADS = 128


@operation
@options.known_options
def activation(
    group: Group,
    x: Tensors,
    kind: str = "silu",
    *,
    bias: Tensors | None = None,
    gate: Tensors | None = None,
    gate_bias: Tensors | None = None,
    gate_up: bool = False,
    scale: Tensors | None = None,
    out: Tensors | None = None,
) -> Work:
    """`act(x + bias) / scale`, or with a gate, `act(gate + gate_bias) * (x + bias) / scale`.

    With `gate_up`, the first half of each row of `x` is the gate. Otherwise `out` may be an input.
    `scale` has a value for each column, as AWQ gives them.
    """
    inputs = options.float_rows(group, "x", x)
    tensors.require_implemented("kind", kind, ACTIVATIONS)
    first, stride = inputs[0], inputs[0].shape[-1]
    if gate_up and (gate is not None or stride % 2):
        raise InvalidArgument("With gate_up, x has an even number of columns, and no other gate.")
    gates = inputs if gate_up else options.like_rows(group, "gate", gate, first)
    if gates is None and gate_bias is not None:
        raise InvalidArgument("gate_bias needs a gate.")
    width = stride // 2 if gate_up else stride
    vectors = {"bias": bias, "gate_bias": gate_bias, "scale": scale}
    read = {name: options.vector(group, name, value, width) for name, value in vectors.items()}
    read |= {"x": inputs, "gate": gates}
    outputs = tensors.output(group, "out", out, (*first.shape[:-1], width), first.dtype)
    result = tensors.like_input(outputs, x)
    return Work(_launch, read, {"out": outputs}, result, in_place=("x", "gate"), kind=kind)


def _launch(group: Group, arrays: Named, kind: str) -> None:
    first = arrays["x"][0]
    stride, width = first.shape[-1], arrays["out"][0].shape[-1]
    if chunks := first.numel() // stride * ceil_div(width, CHUNK):
        items = items_for(group.budget(), "activation", chunks)
        grid = team_grid(group.budget(), ceil_div(chunks, items * _THREADS), _THREADS, items)
        layout = {"width": width, "offset": stride - width, "stride": stride}
        constants = {**layout, "function": Function[kind.upper()]}
        launch(group, "activation", grid, arrays, constants, {"chunks": chunks}, (width,))
