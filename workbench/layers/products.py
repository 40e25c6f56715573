"""Matrix products in all their forms, on torch's kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from workbench.layers import options
from workbench.layers.rows.activations import ACTIVATIONS
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.quantized import Quantized

Operand = Tensor | Quantized


def checked_operand(name: str, operand: object) -> Operand:
    if isinstance(operand, Quantized):
        return operand.checked(name)
    tensor = tensors.as_tensor(name, operand)
    tensors.require_implemented(f"{name}'s dtype", tensor.dtype, options.TORCH_FLOATS)
    return tensor


def stored(operand: Operand) -> Tensor:
    return operand.values if isinstance(operand, Quantized) else operand


def as_floats(operand: Operand, dtype: torch.dtype) -> Tensor:
    return operand.dequantize(dtype) if isinstance(operand, Quantized) else operand.to(dtype)


@options.known_options
@torch.no_grad()
def gemm(
    a: Operand,
    b: Operand,
    c: Tensor | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str = "identity",
    compute_dtype: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    sms: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * c)`, for matrices or batches of them.

    `c` broadcasts to the result, whose `dtype` is by default that of `out`, of a float operand, or
    bfloat16. Operands are converted to `compute_dtype` first. `sms` limits the multiprocessors.
    """
    a, b = checked_operand("a", a), checked_operand("b", b)
    tensors.require_implemented("activation", activation, ACTIVATIONS)
    alpha, beta = tensors.require_number("alpha", alpha), tensors.require_number("beta", beta)
    shape = _result_shape(stored(a), stored(b), transpose_a, transpose_b)
    c, out = (x if x is None else tensors.as_tensor(n, x) for n, x in (("c", c), ("out", out)))
    floats = [each.dtype for each in (a, b) if isinstance(each, Tensor)]
    if len(set(floats)) > 1 and compute_dtype is None:
        raise InvalidArgument(f"a is {floats[0]} and b is {floats[1]}; give a compute_dtype.")
    dtype = dtype or (out.dtype if out is not None else [*floats, torch.bfloat16][0])
    compute = compute_dtype or [*floats, dtype][0]
    for name, each in (("dtype", dtype), ("compute_dtype", compute)):
        tensors.require_implemented(name, each, options.TORCH_FLOATS)
    _require_fitting(stored(a), stored(b), c, out, shape, dtype)
    if c is None and beta not in (0, 1):
        raise InvalidArgument("beta scales c, and there is none.")

    addend = None if c is None or beta == 0 else c.to(compute)
    with nullcontext() if sms is None else _multiprocessors(stored(a).device, sms):
        result = None
        if transpose_b and not transpose_a and compute_dtype is None:
            result = _eight_bit_product(a, b, dtype)
        if result is not None:
            result = result if alpha == 1 else result * alpha
            result = result if addend is None else result.add(addend, alpha=beta)
        else:
            left, right = as_floats(a, compute), as_floats(b, compute)
            left, right = left.mT if transpose_a else left, right.mT if transpose_b else right
            direct = out if compute == dtype else None
            if addend is None and alpha == 1:
                result = torch.matmul(left, right, out=direct)
            else:
                multiply = torch.addmm if len(shape) == 2 else torch.baddbmm
                base, beta = (left.new_empty(()), 0) if addend is None else (addend, beta)
                result = multiply(base, left, right, alpha=alpha, beta=beta, out=direct)
    result = ACTIVATIONS[activation](result)
    return result.to(dtype) if out is None or result is out else out.copy_(result)


@options.known_options
def grouped_gemm(
    a: Sequence[Operand],
    b: Sequence[Operand],
    c: Sequence[Tensor] | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> list[Tensor]:
    """`gemm` of each triple, which may all differ in shape."""
    lists = [a, b, *([] if c is None else [c])]
    if any(type(each) not in (list, tuple) or len(each) != len(a) for each in lists):
        raise InvalidArgument("a, b and c must be lists of one length.")
    return [
        gemm(*operands, transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha, beta=beta)
        for operands in zip(*lists, strict=True)
    ]


def _result_shape(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> tuple[int, ...]:
    if a.dim() == b.dim() and a.dim() in (2, 3):
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        if a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]:
            return (*a.shape[:-1], b.shape[-1])
    raise InvalidArgument(
        f"Cannot multiply {list(a.shape)} by {list(b.shape)}: they must be [m, k] and [k, n], or "
        "batches of as many, once transposed."
    )


def _require_fitting(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    out: Tensor | None,
    shape: tuple[int, ...],
    dtype: object,
) -> None:
    if len(devices := {each.device for each in (a, b, c, out) if each is not None}) > 1:
        raise InvalidArgument(f"The operands are on {' and '.join(sorted(map(str, devices)))}.")
    if c is not None:
        sizes = zip(reversed(c.shape), reversed(shape), strict=False)
        if c.dim() > len(shape) or any(own not in (1, wanted) for own, wanted in sizes):
            raise InvalidArgument(f"c of {list(c.shape)} does not broadcast to {list(shape)}.")
    if out is not None:
        if (out.shape, out.dtype) != (shape, dtype):
            raise InvalidArgument(f"out must be {dtype} {list(shape)}.")
        tensors.require_apart({"out": [out]}, {"a": [a], "b": [b]})


def _eight_bit_product(a: Operand, b: Operand, dtype: torch.dtype) -> Tensor | None:
    """`a @ b.T` on the 8-bit units, for the types, scales and shapes that torch takes there."""
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)) or a.values.dim() != 2:
        return None
    left, right = a.values.contiguous(), b.values.contiguous()
    (m, k), n = left.shape, len(right)
    if a.group_size or b.group_size or left.dtype != right.dtype or k % 16 or n % 16 or not m * n:
        return None
    rows, columns = a.scales.expand(m, 1), b.scales.expand(n, 1).T
    if left.dtype == torch.int8:
        # Longer sums could overflow int32.
        return torch._int_mm(left, right.T) * rows * columns if m > 16 and k < 2**17 else None
    if dtype != torch.bfloat16 or (
        left.is_cuda and torch.cuda.get_device_capability(left.device) < (9, 0)
    ):
        return None
    return torch._scaled_mm(left, right.T, rows.contiguous(), columns.contiguous(), out_dtype=dtype)


@contextmanager
def _multiprocessors(device: torch.device, count: int) -> Iterator[None]:
    """torch's carve-out, which cuBLASLt takes as a target. Both settings are process-wide."""
    if device.type != "cuda" or not hasattr(torch._C, "_set_sm_carveout_experimental"):
        raise Unimplemented(f"torch {torch.__version__} has no limit on SMs for {device}.")
    total = torch.cuda.get_device_properties(device).multi_processor_count
    spared = total - tensors.require_integer("sms", count, 1, total)
    before = torch._C._get_sm_carveout_experimental(), torch.backends.cuda.preferred_blas_library()
    torch._C._set_sm_carveout_experimental(spared)
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(before[0])
        torch.backends.cuda.preferred_blas_library(before[1])
