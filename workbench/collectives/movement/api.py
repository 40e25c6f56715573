"""All-gather, broadcast and all-to-all. They move any dtype as bytes.

For each rank they take a tensor, or a tuple of tensors that then travel in one launch.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from workbench.collectives import distributed
from workbench.collectives.movement.config import KERNELS, Move, Pattern, choose
from workbench.collectives.steps import PACK_BYTES
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.groups.registered import find_registration
from workbench.runtime.launch.kernel import Kernel, edited
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import planned
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors

MAX_TENSORS = 16
Columns = list[list[Tensor]]  # by place in the tuple, then by local rank
Counts = tuple[tuple[int, ...], ...]  # of rows: by local rank, then by peer
Splits = tuple[Counts, Counts]


@operation
def all_gather(
    group: Group,
    x: Tensors,
    *,
    out: Tensors | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """Every rank's `x`, joined along dimension 0. `x` may be its own slice of `out`."""
    inputs = _columns(group, "x", x, uniform=True)
    firsts = [column[0] for column in inputs]
    shapes = [
        (group.size * len(each), *each.shape[1:]) if each.dim() else (group.size,)
        for each in firsts
    ]
    outputs = _outputs(group, out, inputs, [[shape] * len(group.devices) for shape in shapes])
    return _work("all_gather", x, inputs, outputs, in_place=None, async_op=async_op, kernel=kernel)


@operation
def broadcast(
    group: Group, x: Tensors, *, root: int = 0, async_op: bool = False, kernel: Kernel | None = None
) -> Work:
    """Overwrite every rank's `x` with that of `root`, which counts within the group."""
    inputs = _columns(group, "x", x, uniform=True)
    root = tensors.require_integer("root", root, 0, group.size - 1)
    return _work("broadcast", x, [], inputs, async_op=async_op, kernel=kernel, root=root)


@operation
def all_to_all(
    group: Group,
    x: Tensors,
    *,
    input_splits: Sequence[Any] | None = None,
    output_splits: Sequence[Any] | None = None,
    out: Tensors | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """Send each peer its rows of `x`, and get the rows sent to this rank, in rank order.

    Splits have a list of row counts for each local rank, and default to equal parts. Without
    `output_splits` they are worked out, which takes several processes a rendezvous.
    """
    even = input_splits is None and output_splits is None
    inputs = _columns(group, "x", x, uniform=even)
    for column in inputs:
        for index, tensor in enumerate(column):
            if tensor.dim() == 0 or (input_splits is None and len(tensor) % group.size):
                raise InvalidArgument(
                    f"x[{index}] has shape {list(tensor.shape)}; without input_splits its first "
                    f"dimension must be a multiple of the {group.size} ranks."
                )
            if (tensor.shape[1:], tensor.dtype) != (column[0].shape[1:], column[0].dtype):
                raise InvalidArgument(f"The rows of x[{index}] differ from those of x[0].")
    splits = None
    if even:
        shapes: list[list[Any]] = [[tensor.shape for tensor in column] for column in inputs]
    else:
        splits = _splits(group, inputs, input_splits, output_splits)
        shapes = [[(sum(rows), *column[0].shape[1:]) for rows in splits[1]] for column in inputs]
    outputs = _outputs(group, out, inputs, shapes)
    return _work("all_to_all", x, inputs, outputs, async_op=async_op, kernel=kernel, splits=splits)


def _columns(group: Group, name: str, value: Tensors, uniform: bool) -> Columns:
    convert = partial(tensors.uniform if uniform else tensors.per_rank, group, name)
    ranks = value if isinstance(value, list) else [value]
    if not ranks or not isinstance(ranks[0], tuple):
        return [convert(value)]
    count = len(ranks[0])
    if not 0 < count <= MAX_TENSORS or any(
        not isinstance(own, tuple) or len(own) != count for own in ranks
    ):
        raise InvalidArgument(f"{name} must have tuples of one length, from 1 to {MAX_TENSORS}.")
    return [convert([own[place] for own in ranks]) for place in range(count)]


def _named(name: str, columns: Columns) -> dict[str, list[Tensor]]:
    suffix = " (tensor {})" if len(columns) > 1 else ""
    return {name + suffix.format(place): column for place, column in enumerate(columns)}


def _outputs(
    group: Group, out: Tensors | None, inputs: Columns, shapes: list[list[Any]]
) -> Columns:
    if out is None:
        return [list(map(Tensor.new_empty, *pair)) for pair in zip(inputs, shapes, strict=True)]
    outputs = _columns(group, "out", out, uniform=False)
    if len(outputs) != len(inputs):
        raise InvalidArgument(f"out has {len(outputs)} tensors a rank, and x has {len(inputs)}.")
    for column, given, wanted in zip(outputs, inputs, shapes, strict=True):
        for index, (tensor, shape) in enumerate(zip(column, wanted, strict=True)):
            if (tensor.shape, tensor.dtype) != (shape, given[0].dtype):
                raise InvalidArgument(
                    f"out[{index}] is {tensor.dtype} {list(tensor.shape)}; expected "
                    f"{given[0].dtype} {list(shape)}."
                )
    return outputs


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple) or not hasattr(value, "tolist"):
        return value
    if is_dynamo_compiling():
        from workbench.runtime import tracing

        return tracing.eagerly(
            "Splits in a tensor are read on the host. Pass lists.", lambda: value.tolist()
        )
    return value.tolist()


def _row_counts(group: Group, name: str, splits: Any) -> Counts:
    splits = _on_host(splits)
    if not isinstance(splits, list | tuple):
        raise InvalidArgument(f"{name} must be a list with the row counts of each local rank.")
    rows = [_on_host(each) for each in splits]
    if len(group.devices) == 1 and all(isinstance(each, int) for each in rows):
        rows = [rows]
    if len(rows) != len(group.devices) or any(
        not isinstance(r, list | tuple) or len(r) != group.size for r in rows
    ):
        raise InvalidArgument(
            f"{name} must be {len(group.devices)} lists of {group.size} row counts."
        )
    counts = tuple(tuple(tensors.require_integer(name, each, 0) for each in own) for own in rows)
    if max(map(sum, counts)) >= 2**31:
        raise InvalidArgument(f"{name} must come to fewer than 2^31 rows on a rank.")
    return counts


def _splits(group: Group, inputs: Columns, input_splits: Any, output_splits: Any) -> Splits:
    """The rows that each local rank sends to each peer, and that it gets from each."""
    if input_splits is None:
        input_splits = [[len(tensor) // group.size] * group.size for tensor in inputs[0]]
    sent = _row_counts(group, "input_splits", input_splits)
    for column in inputs:
        for index, (tensor, counts) in enumerate(zip(column, sent, strict=True)):
            if len(tensor) != sum(counts):
                raise InvalidArgument(
                    f"input_splits[{index}] comes to {sum(counts)} rows; "
                    f"x[{index}] has {len(tensor)}."
                )
    world = group.world
    given = None if output_splits is None else _row_counts(group, "output_splits", output_splits)
    if given is not None and world.processes.size > 1:
        return sent, given  # the kernel compares them with what the peers send
    by_rank: Sequence[Any] = sent
    if world.processes.size > 1:
        require_group(group)  # which ends a graph, since the processes need a rendezvous
        by_rank = list(chain(*world.rendezvous("all_to_all's splits", sent)))
    received = tuple(
        tuple(by_rank[rank + (peer - own) * group.stride][own] for peer in range(group.size))
        for rank, own in zip(world.ranks_here, group.local_ranks, strict=True)
    )
    for index, (claimed, true) in enumerate(zip(given or received, received, strict=True)):
        if claimed != true:
            raise InvalidArgument(
                f"output_splits[{index}] is {list(claimed)}, but the peers send {list(true)}."
            )
    return sent, received


def _work(name: str, given: Tensors, inputs: Columns, outputs: Columns, **options: Any) -> Work:
    """Without `inputs` it is in place."""
    in_tuples = isinstance(given[0] if isinstance(given, list) else given, tuple)
    result = list(zip(*outputs, strict=True)) if in_tuples else outputs[0]
    reads, writes = _named("x", inputs), _named("out" if inputs else "x", outputs)
    return Work(_move, reads, writes, tensors.like_input(result, given), name=name, **options)


def _move(
    group: Group,
    named: Named,
    name: str,
    kernel: Kernel | None,
    root: int = 0,
    splits: Splits | None = None,
) -> None:
    inputs = [column for label, column in named.items() if label.startswith("x")]
    outputs = [column for label, column in named.items() if label.startswith("out")] or inputs
    x, out = (list(zip(*columns, strict=True)) for columns in (inputs, outputs))
    if name == "all_gather":
        _require_apart_but_own_slices(group, inputs, outputs)
    parts = group.size if name == "all_to_all" else 1
    row_bytes = tuple(
        math.prod(each.shape[1:]) * each.itemsize if splits else each.nbytes // parts
        for each in x[0]
    )
    if not group.world.maps_memory:
        rows = splits and (splits[0][0], splits[1][0])
        return distributed.move(group, name, x[0], out[0], row_bytes, root, rows)
    found = None
    if len(row_bytes) == 1 and not splits and row_bytes[0] % PACK_BYTES == 0:
        found = find_registration(group.world, outputs[0])
    pattern = Pattern.UNEVEN if splits else Pattern[name.upper()]
    dtypes = tuple(tensors.dtype_name(each.dtype) for each in x[0])
    place = found and (found.number, found.offset)
    problem = Move(pattern, root, row_bytes, dtypes, place, edited(kernel, KERNELS))
    plan = planned(group, choose, problem, kernel, name)
    if found and plan.variant.source.name == "move_direct":
        plan.launch(x=inputs[0], out=outputs[0], registered=found.window)
    elif plan.variant.source.name == "move_ll":
        plan.launch(x=x, out=out)
    else:
        ends = splits and [
            tuple(
                to | back << 32 for to, back in zip(accumulate(sent), accumulate(got), strict=True)
            )
            for sent, got in zip(*splits, strict=True)
        ]
        plan.launch(x=x, out=out, ends=ends or ())


def _require_apart_but_own_slices(group: Group, inputs: Columns, outputs: Columns) -> None:
    apart = [
        [
            own[:0] if own.dim() and own.data_ptr() == whole.data_ptr() + rank * own.nbytes else own
            for own, whole, rank in zip(column, wholes, group.local_ranks, strict=True)
        ]
        for column, wholes in zip(inputs, outputs, strict=True)
    ]
    tensors.require_apart(_named("out", outputs), _named("x", apart))
