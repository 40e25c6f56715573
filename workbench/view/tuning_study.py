"""The measurements of the tuning notebook, and the sentences about them."""

import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Markdown

from workbench.bench.compare import INCONCLUSIVE, SLOWER, compare, summary
from workbench.bench.sweep import sweep
from workbench.bench.tune import tune
from workbench.experiments import find_experiment
from workbench.formats.results import reference_results, unreported
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups import tuning
from workbench.runtime.world import World
from workbench.view.article import Article, joined
from workbench.view.plots.style import counted, measured_on, origin, size_label

_EVERY = 5  # calls, one more is made


class Study:
    """Tunes `experiment` into `file`, or into a temporary one, and measures with and without it.

    Without a GPU, `measured` gives the stored results in place of the emulator's.
    """

    def __init__(self, run: Article, experiment: str, file: object = None) -> None:
        if not isinstance(file, str | Path | None):
            raise InvalidArgument(f"tuning_file must be a path, not {file!r}.")
        self._run, self._experiment = run, experiment
        self._scratch = tempfile.TemporaryDirectory(prefix="workbench-")
        self._empty = Path(self._scratch.name, "none.json")
        self._file = Path(file or Path(self._scratch.name, "tuning.json"))

    def tune(self) -> pd.DataFrame:
        run = self._run
        values: dict[str, Any] = run.values
        with tuning.using(self._file):
            if run.devices is None:
                return tune(self._experiment, backend=run.backend, **values)
            with run.world() as world:
                return tune(self._experiment, world=world, **values)

    def sweep(self, tuned: bool) -> pd.DataFrame:
        with tuning.using(self._file if tuned else self._empty):
            return self._run.sweep(self._experiment, contenders=["workbench"])

    def slowed(self, like: pd.DataFrame) -> pd.DataFrame:
        """The points of the untuned sweep `like`, with a fifth more calls for the GPU."""
        record, made = find_experiment(self._experiment), count(1)

        def with_extra_calls(*arguments: Any, **options: Any) -> Any:
            assert record.operation is not None
            if next(made) % _EVERY == 0:
                record.operation(*arguments, **options)
            return record.operation(*arguments, **options)

        slow, tables = replace(record, operation=with_extra_calls), []
        with tuning.using(self._empty), unreported():
            for ranks, rows in like.groupby("ranks"):
                with World(ranks, backend=self._run.backend, devices=self._run.devices) as world:
                    for row in rows.to_dict("records"):
                        point = {each.name: row[each.name] for each in record.parameters}
                        # As near to the calls of `like`'s samples as whole fives allow.
                        point["calls"] = _EVERY * int(np.clip(400 / row["latency_us"], 1, 40))
                        point |= {"contenders": ["workbench"], "mode": "in_context"}
                        tables.append(sweep(slow, world=world, **point))
        return joined(tables)

    def measured(self) -> dict[str, pd.DataFrame]:
        """The sweeps `defaults`, `again` (the same code), `tuned` and `slowed`."""
        if not self._run.on_gpu:
            return {name: stored(name) for name in ("defaults", "again", "tuned", "slowed")}
        runs = {name: self.sweep(name == "tuned") for name in ("defaults", "tuned", "again")}
        return runs | {"slowed": self.slowed(runs["defaults"])}


def stored(name: str) -> pd.DataFrame:
    return reference_results(f"tuning/{name}")


def checked(found: pd.DataFrame) -> Markdown:
    kept = "" if found.latency_us.notna().any() else " Nothing was timed, so nothing was kept."
    return Markdown(
        f"**{found.tried.sum()} configurations** were on offer at {len(found)} points, and "
        f"{found.rejected.sum()} were rejected as wrong or too large "
        f"({measured_on(found)}).{kept}"
    )


def winners(found: pd.DataFrame) -> pd.DataFrame:
    """The points at which something beat the defaults, from the stored search if none was timed."""
    table = found if found.latency_us.notna().any() else stored("search")
    won = table[table.configuration.map(bool)].reset_index(drop=True)
    settings = pd.DataFrame(list(won.configuration)).convert_dtypes().astype(object).fillna("")
    times = won[["ranks", "tokens", "default_us", "latency_us", "speedup"]].round(2)
    return times.rename(columns={"latency_us": "tuned_us"}).join(settings)


def thresholds(found: pd.DataFrame) -> Markdown:
    table = found if found.latency_us.notna().any() else stored("search")
    lines = [f"{origin(table)}:\n"]
    for (ranks, hidden), rows in table.groupby(["ranks", "hidden"]):
        firsts = rows[rows.algorithm != rows.algorithm.shift()]
        spans = (
            f"{r.algorithm} from {r.tokens} ({size_label(r.bytes)})" for r in firsts.itertuples()
        )
        lines.append(
            f"- At {counted(ranks, 'rank')} and hidden {hidden}, by tokens: {', '.join(spans)}."
        )
    return Markdown("\n".join(lines))


def findings(runs: dict[str, pd.DataFrame]) -> Markdown:
    tuned, again, slowed = (
        compare(runs["defaults"], runs[n]) for n in ("tuned", "again", "slowed")
    )
    return Markdown(
        f"{origin(runs['defaults'])}.\n\n"
        f"- **Tuned (B) against the defaults (A).** {summary(tuned)}\n"
        f"- The same code twice: {(again.verdict != INCONCLUSIVE).sum()} of {len(again)} points "
        "are flagged.\n"
        f"- With every fifth call made twice: {(slowed.verdict == SLOWER).sum()} of "
        f"{len(slowed)} points are flagged as slower."
    )
