"""`workbench balance`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from workbench.runtime.errors import InvalidArgument


def balance(
    loads: Annotated[list[Path], typer.Argument(help="Each file is one workload.")],
    ranks: Annotated[int, typer.Option(help="Expert-parallel ranks.")],
    slots_per_rank: Annotated[int, typer.Option(help="Experts that a rank can hold.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help=".json or .pt for SGLang, .yaml for TensorRT-LLM."),
    ] = None,
    method: Annotated[str, typer.Option(help="auto (ours), greedy or hierarchical.")] = "auto",
    nodes: Annotated[int, typer.Option(help="With --groups: keep groups on nodes.")] = 1,
    groups: Annotated[int, typer.Option(help="The model's expert groups.")] = 1,
    top_k: Annotated[int, typer.Option(help="For the traffic between nodes.")] = 8,
    top_groups: Annotated[int | None, typer.Option(help="Likewise; by default half.")] = None,
    previous: Annotated[Path | None, typer.Option(help="The placement in use.")] = None,
    max_moves: Annotated[int | None, typer.Option(help="Slots of a layer that may change.")] = None,
    check: Annotated[
        list[Path] | None, typer.Option(help="Loads to report on, but not to plan for.")
    ] = None,
    layer_updates_per_iter: Annotated[int, typer.Option(help="For TensorRT-LLM's file.")] = 0,
) -> None:
    """Plan where an MoE model's experts live. This needs no GPU or compiler.

    LOADS are SGLang's .json or .pt files, TensorRT-LLM's folders, CSV or .npy files, or folders of
    such files. Give one for each kind of traffic, rather than their sum.
    """
    import torch

    from workbench import balance as balancer
    from workbench.balance.files.placement_files import placement_path, sglang_flags

    if out is not None and any(
        placement_path(out).resolve() == path.resolve() for path in [*loads, *(check or [])]
    ):
        raise InvalidArgument(f"{out} is a file of loads, and would be overwritten.")
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        workloads = {"fitted": balancer.read_workloads(*loads)}
        if check:
            workloads["checked"] = balancer.read_workloads(*check)
    for note in notes:
        print(f"Note: {note.message}", file=sys.stderr)
    fitted = workloads["fitted"]
    before = None if previous is None else balancer.read_placement(previous, ranks)
    layout = {"ranks": ranks, "slots_per_rank": slots_per_rank, "nodes": nodes, "groups": groups}
    chosen = balancer.plan(fitted, **layout, method=method, previous=before, max_moves=max_moves)

    count, layers, experts = fitted.shape
    rows = {"no balancing": balancer.Placement.contiguous(experts, ranks=ranks, layers=layers)}
    rows |= {} if before is None else {"previous": before}
    for baseline in ("greedy", "hierarchical") if nodes > 1 else ("greedy",):
        if baseline != method and (baseline == "greedy" or groups % nodes == 0):
            rows[baseline] = balancer.plan(fitted, **layout, method=baseline)  # type: ignore[arg-type]
    rows[f"{method} (this plan)"] = chosen

    def mean(of_layers: torch.Tensor, counts: torch.Tensor) -> str:
        return f"{float(of_layers[counts.any(-1)].mean().nan_to_num()):12.3f}"

    lines = [
        f"{count} workload(s) of {layers} layers x {experts} experts, on {ranks} ranks of "
        f"{slots_per_rank} slots.",
        "Imbalance is the busiest rank's load over the mean, minus 1, over the layers with load.",
        " " * 26 + "".join(f"{name:>12}" for name in workloads),
    ]
    lines[-1] += "  other nodes that a token reaches (estimate)" * (nodes > 1)
    gate = {"top_k": min(top_k, experts // groups * (top_groups or -(-groups // 2)))}
    for name, placement in rows.items():
        cells = [mean(placement.imbalance(counts), counts) for counts in workloads.values()]
        if nodes > 1:
            reached = balancer.node_traffic(
                placement, fitted, nodes=nodes, groups=groups, top_groups=top_groups, **gate
            )
            cells.append(mean(reached, fitted.sum(0)))
        lines.append(f"{name:26}{''.join(cells)}")
    if before is not None:
        moves = chosen.moves_from(before)
        lines.append(f"{int(moves.sum())} slots change, at most {int(moves.max())} in a layer.")
    if out is None:
        lines.append("Nothing was written: give -o FILE.")
    else:
        balancer.write_placement(chosen, out, layer_updates_per_iter=layer_updates_per_iter)
        lines.append(f"Wrote {out}.")
        if flags := sglang_flags(chosen, placement_path(out)):
            lines += ["Start SGLang with these beside your other flags:", f"  {flags}"]
    print(*lines, sep="\n")
