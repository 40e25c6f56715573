"""`workbench decode-step`."""

from pathlib import Path
from typing import Annotated

import typer

from workbench.cli import arguments

_FIGURES = ("max_error", "latency_us", "communication_us", "wire_bytes")


def decode_step(
    model: Annotated[
        str, typer.Option(help="Random models, by type.")
    ] = "llama,qwen3_moe,deepseek_v3",
    ranks: Annotated[str, typer.Option(help="Rank counts.")] = "1,2,4",
    parallel: Annotated[str, typer.Option(help="Parallel modes.")] = "tensor,sequence,expert,helix",
    size: Annotated[str | None, typer.Option(help="large on a GPU, else small.")] = None,
    requests: Annotated[int | None, typer.Option(help="Requests in the step.")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens of each request.")] = None,
    backend: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="Store the results, as .json or .csv.")] = None,
) -> None:
    """Check a parallel decode step against transformers, and time it and its collectives."""
    from workbench.bench.decode_step import sweep_decode_step
    from workbench.formats.results import require_suffix, save_results

    require_suffix(out, ".json", ".csv")
    lists = arguments.split(["--model", model, "--ranks", ranks, "--parallel", parallel])[1]
    table = sweep_decode_step(**lists, size=size, requests=requests, length=length, backend=backend)
    if out is not None:
        save_results(table, out)
    print(f"{table.device.iloc[0]}; {table.topology.iloc[0]}")
    shown = table.filter(["model", "ranks", "contender", "correct", *_FIGURES])
    print(shown.dropna(axis=1, how="all").to_string(index=False, float_format="{:.1f}".format))
    raise typer.Exit(0 if table.correct.all() else 1)
