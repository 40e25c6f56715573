"""Layer norm and RMS norm, of whole rows and of the heads in a row."""

import torch
from torch import Tensor

from workbench.collectives.all_reduce.api import Normed
from workbench.layers import options
from workbench.layers.rows.launch import launch, row_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.quantized import Quantized, with_scales
from workbench.runtime.tensors import Tensors

KINDS = ("rms", "layer")


@operation
@options.known_options
def norm(
    group: Group,
    x: Tensors,
    weight: Tensors | None = None,
    beta: Tensors | None = None,
    *,
    kind: str = "rms",
    eps: float = 1e-6,
    bias: Tensors | None = None,
    residual: Tensors | None = None,
    alpha: float = 1.0,
    second_residual: Tensors | None = None,
    prenorm: bool = False,
    quantize: torch.dtype | None = None,
    scale: Tensors | None = None,
    out: Tensors | None = None,
    residual_out: Tensors | None = None,
    scales_out: Tensors | None = None,
) -> Work:
    """`norm(z) * weight + beta`, where `z = x + bias + alpha * residual + second_residual`.

    With `prenorm` or `residual_out`, the result is (normed, z). With `quantize`, normed is a
    `Quantized` with a scale for each row, or the static `scale`. An output may be an input.
    """
    inputs = options.float_rows(group, "x", x)
    first, width = inputs[0], inputs[0].shape[-1]
    if tensors.require_number("alpha", alpha) != 1 and residual is None:
        raise InvalidArgument("alpha scales the residual, and there is none.")
    tensors.require_implemented("quantize", quantize, (None, *tensors.EIGHT_BITS))
    read = {
        "x": inputs,
        "residual": options.like_rows(group, "residual", residual, first),
        "second_residual": options.like_rows(group, "second_residual", second_residual, first),
        "bias": options.vector(group, "bias", bias, width),
        "weight": options.vector(group, "weight", weight, width),
        "beta": options.vector(group, "beta", beta, width),
    }
    written = {"out": tensors.output(group, "out", out, first.shape, quantize or first.dtype)}
    normed = tensors.like_input(written["out"], x)
    if prenorm or residual_out is not None:
        written["residual_out"] = tensors.output(
            group, "residual_out", residual_out, first.shape, first.dtype
        )
    one_a_row = (*first.shape[:-1], 1)
    if scales := with_scales(group, read, written, quantize, scale, scales_out, one_a_row):
        normed = Quantized(normed, tensors.like_input(scales, x))
    if "residual_out" in written:
        normed = Normed(normed, tensors.like_input(written["residual_out"], x))
    terms = "x", "residual", "second_residual"
    return Work(
        _launch, read, written, normed, in_place=terms, kind=kind, eps=eps, alpha=float(alpha)
    )


@operation
@options.known_options
def head_norm(
    group: Group,
    x: Tensors,
    weight: Tensors,
    beta: Tensors | None = None,
    *,
    heads: int,
    offset: int = 0,
    kind: str = "rms",
    eps: float = 1e-6,
) -> Work:
    """In place, the norm of each of `heads` heads as wide as `weight`, from column `offset` on."""
    inputs = options.float_rows(group, "x", x)
    weights = tensors.uniform(group, "weight", weight, shared=True)
    width = len(tensors.require_shape("weight", weights[0], "head_dim"))
    heads = tensors.require_integer("heads", heads, 1)
    offset = tensors.require_integer("offset", offset, 0)
    if width == 0 or offset + heads * width > inputs[0].shape[-1]:
        raise InvalidArgument(
            f"{heads} heads of {width} from column {offset} do not fit in rows of "
            f"{inputs[0].shape[-1]}."
        )
    read = {
        "weight": options.vector(group, "weight", weights, width),
        "beta": options.vector(group, "beta", beta, width),
    }
    result = tensors.like_input(inputs, x)
    return Work(
        _launch, read, {"x": inputs}, result, kind=kind, eps=eps, heads=heads, offset=offset
    )


def _launch(
    group: Group,
    arrays: Named,
    kind: str,
    eps: float,
    alpha: float = 1.0,
    heads: int = 1,
    offset: int = 0,
) -> None:
    tensors.require_implemented("kind", kind, KINDS)
    eps = tensors.require_number("eps", eps, 0)
    first: Tensor = arrays["x"][0]
    stride, width = first.shape[-1], (arrays["weight"] or [first])[0].shape[-1]
    if rows := first.numel() // stride * heads:
        grid = row_grid(group.budget(), "norm", rows, width)
        arrays = {"out": arrays["x"], **arrays}  # head_norm works in place
        layout = {"width": width, "heads": heads, "offset": offset, "stride": stride}
        constants = {**layout, "centers": kind == "layer", "finds_scale": "scales_out" in arrays}
        numbers = {"rows": rows, "alpha": alpha, "eps": eps, "inverse_width": 1 / width}
        launch(group, "norm", grid, arrays, constants, numbers, (width, offset, stride))
