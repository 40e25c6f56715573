"""Writes docs/figures.md from the stored results: python -m reports.figures."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

import workbench as wb
from reports import measure
from workbench.experiments.figures import geometric_mean
from workbench.runtime.files import REFERENCE_RESULTS, write_text
from workbench.view.balance_study import slowest_ranks
from workbench.view.plots.peer_plot import speedups
from workbench.view.plots.style import size_label

TEMPLATE = Path(__file__).with_name("figures.md.j2")
PAGE = Path(__file__).parents[1] / "docs" / "figures.md"


def significant(value: float) -> str:
    """Three digits, or all of those before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def render(folder: Path = REFERENCE_RESULTS) -> str:
    @cache
    def table(name: str) -> pd.DataFrame:
        return wb.load_results(folder / f"{name}.json")

    def rows(name: str, contender: str = "workbench", **point: Any) -> pd.DataFrame:
        """The right results of the contenders that match a pattern, at a point."""
        found = table(name)
        found = found[found.correct & found.contender.str.fullmatch(contender)]
        for key, value in point.items():
            found = found[found[key] == value]
        if found.empty:
            raise LookupError(f"{name}.json has no right result of {contender} at {point}.")
        return found

    def row(name: str, contender: str = "workbench", **point: Any) -> pd.Series:
        """The fastest of them, each of which must have one row there."""
        found = rows(name, contender, **point)
        if found.contender.duplicated().any():
            raise LookupError(f"{name}.json has several results of {contender} at {point}.")
        return found.loc[found.latency_us.idxmin()]

    def lead(name: str, rival: str, ours: str = "workbench") -> pd.Series:
        mine = rows(name, ours).assign(contender="workbench")
        return speedups(pd.concat([mine, rows(name, f"{rival}.*")]), rival)

    def runs() -> list[dict[str, Any]]:
        """The timed results, grouped by when and where they were measured."""
        names: dict[tuple[str, ...], list[str]] = {}
        for path in sorted([*folder.glob("*.json"), *folder.glob("tuning/*.json")]):
            results = table(name := path.relative_to(folder).with_suffix("").as_posix())
            made, first = results.attrs["environment"], results.iloc[0]
            key = made["date"], first.device, first.topology, made["versions"]["torch"]
            names.setdefault(key, []).append(name)
        keys = "date", "device", "topology", "torch"
        largest_first = sorted(names.items(), key=lambda item: -len(item[1]))
        return [dict(zip(keys, key, strict=True), names=own) for key, own in largest_first]

    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "digits": significant,
        "size": size_label,
        "count": "{:,.0f}".format,
        "times": "{:.2f}x".format,
        "percent": lambda share, places=0: f"{share:.{places}%}",
        "fixed": lambda value, places=3: f"{value:.{places}f}",
        "geometric_mean": geometric_mean,
    }
    return environment.from_string(TEMPLATE.read_text()).render(
        table=table,
        rows=rows,
        row=row,
        us=lambda *which, **point: significant(row(*which, **point).latency_us),
        lead=lead,
        slowest_ranks=slowest_ranks,
        runs=runs(),
        against_sglang=measure.races(folder)[0].ratios,
        compare=lambda name: wb.compare(table("tuning/defaults"), table(f"tuning/{name}")),
        stored=lambda name: json.loads((folder / f"{name}.json").read_text()),
    )


if __name__ == "__main__":
    write_text(PAGE, render())
