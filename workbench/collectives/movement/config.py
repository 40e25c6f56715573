"""Chooses the launch of an all-gather, a broadcast or an all-to-all."""

from dataclasses import replace
from typing import NamedTuple

from workbench.collectives import steps
from workbench.collectives.steps import CHUNK_BYTES, PACK_BYTES, UNIT_BYTES
from workbench.runtime.errors import NotForThisKernel
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div

Pattern = enum_in("collectives/movement/routes.cuh", "Pattern")
KERNELS = ("move_ll", "move_staged", "move_direct")


class Move(NamedTuple):
    """What all ranks agree on."""

    pattern: int
    root: int
    row_bytes: tuple[int, ...]  # of each tensor; with even parts, of the part for one peer
    dtypes: tuple[str, ...]
    registered: tuple[int, int] | None  # the output's registration and offset
    kernel: str | None  # if the caller has chosen


def choose(share: Share, problem: Move) -> Config:
    pattern, root, row_bytes, dtypes, registered, asked = problem
    even, ranks, threads = pattern != Pattern.UNEVEN, share.ranks, share.budget.threads
    units = max(sum(ceil_div(nbytes, UNIT_BYTES) for nbytes in row_bytes), 1)
    # With uneven splits no rank knows the largest, so all take the same grid for any size.
    grid = steps.ll_grid(share, units * ranks) if even else None
    usable = {"move_ll": "it is small enough for LL"} if grid else {}
    usable |= {"move_direct": "its output is registered"} if registered else {}
    usable |= {"move_staged": "it is uneven, or too large for LL"}
    name = asked or next(iter(usable))
    if name not in usable:
        raise NotForThisKernel(f"{name} cannot make this call; {next(iter(usable))} would.")

    sizes = ", ".join(map("{} bytes of {}".format, row_bytes, dtypes))
    details = f"{sizes} a {'peer' if even else 'row'}, {name}"
    details += f", root {root}" * (pattern == Pattern.BROADCAST)
    details += f" at {registered}" * (name == "move_direct")
    rule = "the call asked for it" if asked else usable[name]
    config = Config(name, rule, 1, threads, constants={"pattern": pattern}, details=details)
    if registered and name == "move_direct":
        wanted = ceil_div(row_bytes[0], CHUNK_BYTES * threads // 32)
        numbers = {"offset": registered[1], "part_bytes": row_bytes[0], "root": root}
        return replace(
            config, blocks=min(steps.most_blocks(share, config), wanted), numbers=numbers
        )
    listed = {"row_bytes": row_bytes, "root": root}
    if grid and name == "move_ll":
        return replace(
            config,
            blocks=grid[0],
            threads=grid[1],
            numbers=listed | {"units": units},
            list_words=3 * len(row_bytes),
            workspace="sentinel",
            workspace_bytes=2 * units * ranks * PACK_BYTES,
        )
    is_broadcast = pattern == Pattern.BROADCAST
    padded = sum(ceil_div(each, CHUNK_BYTES) * CHUNK_BYTES for each in row_bytes)
    streamed = even and steps.is_streamed(share, padded * (1 if is_broadcast else ranks))
    constants = {"pattern": pattern, "streamed": streamed}
    words = 3 * len(row_bytes) + ranks * (not even)
    config = replace(config, constants=constants, numbers=listed, list_words=words)
    if is_broadcast:  # the peers hold a share each
        padded = ceil_div(padded, max(ranks - 1, 1))
    if not is_broadcast and pattern != Pattern.ALL_GATHER:
        return steps.in_steps(share, config, padded if even else None, ranks)
    if ranks <= 2:
        return steps.in_steps(share, config, padded, 1)
    # A block pulls many chunks for each that it stages, and so takes shorter steps.
    return steps.in_steps(share, replace(config, threads=max(threads // 2, 32)), padded, 1, 1)
