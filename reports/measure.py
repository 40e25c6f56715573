"""Measures the reference results on a GPU, storing each as it comes."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import typer
import yaml

import workbench as wb
from reports import exported
from workbench.estimates import model_errors
from workbench.formats.latency_table import read_latencies
from workbench.runtime.files import REFERENCE_RESULTS, write_text
from workbench.runtime.groups.tuning import using
from workbench.view import balance_study, tuning_study
from workbench.view.article import Article
from workbench.view.plots.peer_plot import Race, headline_table, plot_against_peers

SWEEPS = yaml.safe_load(Path(__file__).with_name("sweeps.yaml").read_text())


@dataclass(frozen=True)
class Run:
    out: Path
    loads: str | None
    unseen: str | None
    credit: str | None
    latencies: Path | None

    def save(self, name: str, table: pd.DataFrame) -> None:
        wb.save_results(table, self.out / f"{name}.json")
        for row in table[~table.correct].itertuples():
            print(f"{name}: {row.contender} is wrong. {row.note}")


def sweep(name: str, options: dict[str, Any], run: Run) -> None:
    usual = {"experiment": name, "backend": "cuda", "mode": "in_context"}
    run.save(name, wb.sweep(**usual | options))


def races(folder: Path) -> list[Race]:
    fused, narrower, helix, moe = (
        wb.load_results(folder / f"{name}.json") for name in SWEEPS["comparison"]
    )
    return [
        Race("All-reduce + RMSNorm", "sglang", [narrower, fused]),
        Race("All-reduce + RMSNorm", "flashinfer", [fused]),
        Race("Helix all-to-all", "flashinfer", [helix]),
        Race("MoE dispatch + combine", "flashinfer", [moe]),
    ]


def comparison_plot(run: Run) -> None:
    """The README's plot and table."""
    plot_against_peers(found := races(run.out)).savefig(run.out / "peers.png", dpi=110)
    print(headline_table(found))


def _balance_study(run: Run) -> balance_study.Study:
    return balance_study.Study(run.loads, run.unseen, ranks=32, slots_per_rank=9)


def expert_time(run: Run) -> None:
    study = _balance_study(run)
    run.save("expert_time", study.expert_times(True, run.credit))


def spare_slots(run: Run) -> None:
    study = _balance_study(run)
    run.save("spare_slots", study.times_by_spare_slots(True, run.credit))


def imbalance(run: Run) -> None:
    """Counts tokens on the host, so it needs no GPU."""
    study = _balance_study(run)
    fit, unseen, layout = study.fit, study.unseen, {"ranks": 32, "slots_per_rank": 9}
    nodes, plan = {"nodes": 4, "groups": 8}, partial(wb.balance.plan, **layout)

    def judged(placement: wb.balance.Placement) -> dict[str, float]:
        of_layers = {
            "fitted": placement.imbalance(fit),
            "unseen": placement.imbalance(unseen),
            "step of 128": placement.imbalance(unseen, 128),
            "step of 16": placement.imbalance(unseen, 16),
            "other nodes": wb.balance.node_traffic(placement, fit, **nodes),
        }
        return {name: float(each.mean()) for name, each in of_layers.items()}

    def left_out(method: str, index: int) -> float:
        others = fit[[each for each in range(len(fit)) if each != index]]
        return float(plan(others, method=method).imbalance(fit[index]).mean())

    def drift(start: wb.balance.Placement) -> dict[str, dict[str, float]]:
        replay = wb.balance.replay(start, torch.cat([fit[:1], unseen]))
        return {
            name: {"imbalance": float(each.mean()), "moves": float(replay.moves[name].mean())}
            for name, each in replay.imbalance.items()
        }

    began = time.perf_counter()
    ours, seconds = plan(fit), time.perf_counter() - began
    plans = study.placements | {
        "hierarchical": plan(fit, method="hierarchical", **nodes),
        "workbench, groups on nodes": plan(fit, **nodes),
    }
    record = {
        "format": "collective-workbench imbalance",
        "version": 1,
        "source": run.credit or study.source,
        "shape": {"layers": fit.shape[1], "experts": study.experts, **layout, **nodes},
        "seconds": round(seconds, 1),
        "plans": {name: judged(placement) for name, placement in plans.items()},
        "left_out": {m: [left_out(m, i) for i in range(len(fit))] for m in ("auto", "greedy")},
        "drift": {"first": drift(plan(fit[0])), "all": drift(ours)},
    }
    write_text(run.out / "balance/imbalance.json", json.dumps(record, indent=1) + "\n")


def errors_of_estimates(run: Run) -> None:
    source = "H100 SXM tables of ai-dynamo/aiconfigurator, (c) NVIDIA Corporation, Apache-2.0"
    summary = model_errors.summarise(read_latencies(run.latencies), source)
    model_errors.store(summary, run.out / "scale_out/model_errors.json")
    for name, group in summary["groups"].items():
        print(f"{name}: {group['error']:.1%}, and the naive guess {group['naive_error']:.1%}")


def exported_examples(run: Run) -> None:
    run.save("exported", exported.measure())


def tuning(run: Run, ranks: Sequence[int] = (2, 4, 8)) -> None:
    study = _tuning_study(ranks)
    # How long it took says more of the host and its cache than of the search.
    wb.save_results(study.tune().drop(columns="seconds"), run.out / "tuning/search.json")
    run.save("tuning/defaults", defaults := study.sweep(False))
    run.save("tuning/tuned", study.sweep(True))
    run.save("tuning/slowed", study.slowed(defaults))
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(_defaults_again, run, ranks).result()


def _defaults_again(run: Run, ranks: Sequence[int]) -> None:
    run.save("tuning/again", _tuning_study(ranks).sweep(False))


def _tuning_study(ranks: Sequence[int]) -> tuning_study.Study:
    name = "all_reduce_rmsnorm"
    article = Article(name, backend="cuda", ranks=list(ranks), tokens=None, hidden=7168)
    return tuning_study.Study(article, name)


Job = Callable[[Run], None]
AREAS: dict[str, dict[str, Job]] = {
    area: {name: partial(sweep, name, options) for name, options in sweeps.items()}
    for area, sweeps in SWEEPS.items()
}
AREAS["comparison"]["comparison_plot"] = comparison_plot
AREAS["balance"] |= {"expert_time": expert_time, "spare_slots": spare_slots, "imbalance": imbalance}
AREAS |= {"tuning": {"tuning": tuning}, "estimates": {"model_errors": errors_of_estimates}}
AREAS["export"] = {"exported": exported_examples}
NEEDS = dict.fromkeys(("expert_time", "spare_slots", "imbalance"), "loads")
NEEDS["model_errors"] = "latencies"


def chosen_jobs(names: list[str], run: Run) -> dict[str, Job]:
    jobs = {name: job for area in AREAS.values() for name, job in area.items()}
    if unknown := set(names) - AREAS.keys() - jobs.keys():
        known = ", ".join(AREAS)
        raise typer.BadParameter(f"{min(unknown)!r} is no result, and none of the areas {known}.")
    chosen = {}
    for name in names or AREAS:
        chosen |= AREAS.get(name) or {name: jobs[name]}
    for name, option in NEEDS.items():
        if name in chosen and getattr(run, option) is None:
            print(f"{name} is left out, because it needs --{option}.")
            del chosen[name]
    return chosen


def measure(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Results, or areas: {', '.join(AREAS)}.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder of the results.")] = REFERENCE_RESULTS,
    restart: Annotated[bool, typer.Option(help="Do not resume an unfinished run.")] = False,
    loads: Annotated[str | None, typer.Option(help="Expert loads to plan for.")] = None,
    unseen: Annotated[str | None, typer.Option(help="Expert loads to run.")] = None,
    credit: Annotated[str | None, typer.Option(help="A line that names those loads.")] = None,
    latencies: Annotated[Path | None, typer.Option(help="aiconfigurator's H100 table.")] = None,
) -> None:
    """Measure everything, or what is named. After an interruption, the same command resumes."""
    run = Run(out, loads, unseen, credit, latencies)
    jobs, pending = chosen_jobs(names or [], run), out / ".pending"  # an empty file for each job
    left = [name for name in jobs if (pending / name).exists() and not restart]
    if left:
        print(f"Resuming with {len(left)} of {len(jobs)} results; --restart measures all again.")
    pending.mkdir(parents=True, exist_ok=True)
    for name in (left := left or list(jobs)):
        (pending / name).touch()
    for number, name in enumerate(left, 1):
        print(f"[{number}/{len(left)}] {name}", flush=True)
        with using(pending / "no tuned settings.json"):
            jobs[name](run)
        (pending / name).unlink()
    if not any(pending.iterdir()):
        pending.rmdir()


if __name__ == "__main__":
    try:
        typer.run(measure)
    except wb.WorkbenchError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
