"""Says of each point of two sweeps whether it got faster or slower."""

import math
import os
import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import stats

from workbench.experiments import all_experiments
from workbench.experiments.figures import geometric_mean
from workbench.formats.results import COLUMNS, load_results
from workbench.runtime.errors import InvalidArgument

Results: TypeAlias = pd.DataFrame | str | os.PathLike[str]
FASTER, SLOWER, INCONCLUSIVE, WRONG = "faster", "slower", "inconclusive", "wrong"
THRESHOLD = 0.06  # above what all but a few points move between two runs on an H200
CONFIDENCE = 0.99
LEAST_SAMPLES = 5  # with fewer on both sides, no outcome is rare enough for that confidence
_MOST_SAMPLES = 1000  # every pair of them is compared
_CONDITIONS = ("device", "topology", "transport", "mode", "streams")
_WHO_HAS_SAMPLES = (
    "Only a sweep on a GPU has them, as samples_us: the emulator times nothing, and logs and some "
    "stored tables keep only one time a point."
)


def compare(
    a: Results,
    b: Results,
    *,
    threshold: float = THRESHOLD,
    contenders: tuple[str, str] | None = None,
) -> pd.DataFrame:
    """A row for each point that both sweeps have, with a `verdict` on `b` against `a`.

    It is `slower` or `faster` if the whole 99% interval of the ratio of the times lies beyond
    `threshold`, `wrong` if only `a` is correct, and otherwise `inconclusive`. Each contender is
    compared with itself, or else the first of `contenders` in `a` with the second in `b`.
    """
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= threshold < 1:
        raise InvalidArgument(f"threshold is a fraction, such as 0.05 for 5%, not {threshold!r}.")
    before, after = _sweep("A", a), _sweep("B", b)
    if contenders is not None:
        before, after = _pair_up(before, after, contenders)
    keys = _keys(before, after)
    old, new = _by_point("A", before, keys), _by_point("B", after, keys)
    pairs = [(old[point], new[point]) for point in old if point in new]
    if not pairs:
        raise InvalidArgument(f"A and B have no point in common. {_why_apart(before, after, keys)}")
    rows = [{key: x.get(key) for key in keys} | _judge(x, y, float(threshold)) for x, y in pairs]
    table = pd.DataFrame(rows)
    if table.ratio.isna().all() and WRONG not in set(table.verdict):
        raise InvalidArgument(f"No point has samples in both A and B. {_WHO_HAS_SAMPLES}")
    notes = list(_differences(pairs))
    for name, own in (("A", old), ("B", new)):
        if len(own) > len(pairs):
            notes.append(f"{len(own) - len(pairs)} point(s) are only in {name}, and are left out.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    places = [[side["device"], side["topology"]] for side in pairs[0]]
    stored = all(side.attrs.get("stored") for side in (before, after))
    table.attrs = {
        "threshold": float(threshold),
        "warnings": notes,
        "places": places,
        "stored": stored,
    }
    return table


def has_regressed(comparison: pd.DataFrame) -> bool:
    return bool(comparison.verdict.isin([SLOWER, WRONG]).any())


def summary(comparison: pd.DataFrame) -> str:
    counts = comparison.verdict.value_counts()
    shown = [FASTER, SLOWER, INCONCLUSIVE, *[WRONG] * (WRONG in counts)]
    text = f"Of {len(comparison)} points, " + ", ".join(f"{counts.get(v, 0)} {v}" for v in shown)
    if len(ratios := comparison.ratio.dropna()):
        text += (
            f". B's time is {geometric_mean(ratios):.3f}x A's by geometric mean "
            f"({ratios.min():.3f}x to {ratios.max():.3f}x)"
        )
    return f"{text}."


def _sweep(name: str, given: object) -> pd.DataFrame:
    table = load_results(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(table, pd.DataFrame):
        raise InvalidArgument(f"{name} must be a sweep or a path, not a {type(given).__name__}.")
    if missing := [column for column in COLUMNS if column not in table]:
        raise InvalidArgument(f"{name} is not a sweep: it lacks {', '.join(missing)}.")
    return table


def _pair_up(a: pd.DataFrame, b: pd.DataFrame, names: object) -> Iterator[pd.DataFrame]:
    if not isinstance(names, tuple | list) or len(names) != 2:
        raise InvalidArgument(f"contenders must be two names, A's and B's, not {names!r}.")
    for side, table, name in zip("AB", (a, b), names, strict=True):
        if name not in list(table.contender):
            known = ", ".join(map(str, table.contender.unique()))
            raise InvalidArgument(f"{side} has no contender {name!r}; it has {known}.")
        yield table[table.contender == name].assign(contender=" -> ".join(dict.fromkeys(names)))


def _keys(a: pd.DataFrame, b: pd.DataFrame) -> list[str]:
    """What names a point. A sweep's parameters stand between `contender` and `bytes`."""
    names = []
    for table in (a, b):
        columns = list(table)
        if "bytes" in columns:
            names += columns[columns.index("contender") + 1 : columns.index("bytes")]
        # Where several experiments were joined, the later ones' parameters come last.
        for name, record in all_experiments().items():
            names += [each.name for each in record.parameters if name in list(table.experiment)]
    shared = [name for name in dict.fromkeys([*names, "bytes"]) if name in a and name in b]
    modes = ["mode"] * any("mode" in table and table["mode"].nunique() > 1 for table in (a, b))
    return list(dict.fromkeys(["experiment", "contender", *shared, *modes]))


def _by_point(name: str, table: pd.DataFrame, keys: list[str]) -> dict[Any, dict[str, Any]]:
    points: dict[Any, dict[str, Any]] = {}
    for row in table.to_dict("records"):
        point = tuple(_hashable(row.get(key)) for key in keys)
        if points.setdefault(point, row) is not row:
            if "samples_us" not in table:  # a study's table, whose points we cannot name
                raise InvalidArgument(f"{name} has no samples. {_WHO_HAS_SAMPLES}")
            shown = ", ".join(f"{k}={v}" for k, v in zip(keys, point, strict=True) if v is not None)
            raise InvalidArgument(f"{name} has two rows for {shown}; keep one.")
    return points


def _hashable(value: object) -> object:
    return repr(value) if isinstance(value, list | dict) else None if pd.isna(value) else value


def _why_apart(a: pd.DataFrame, b: pd.DataFrame, keys: list[str]) -> str:
    for key in keys:
        old, new = (sorted(set(map(str, table.get(key, ())))) for table in (a, b))
        if not set(old) & set(new):
            shown = [", ".join(values[:6]) or "none" for values in (old, new)]
            return f"A's {key}: {shown[0]}. B's: {shown[1]}."
    return f"A point is named by {', '.join(keys)}."


def _differences(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> Iterator[str]:
    for name in _CONDITIONS:
        values = [(x.get(name), y.get(name)) for x, y in pairs]
        for old, new in dict.fromkeys(v for v in values if all(isinstance(e, str) for e in v)):
            if old != new:
                yield f"A and B differ in {name}, which alone changes times: {old} against {new}."


def _log_samples(row: dict[str, Any]) -> Any:
    samples = row.get("samples_us")
    if samples is None or isinstance(samples, float):  # an empty cell
        return np.array([])
    if not isinstance(samples, list | tuple | np.ndarray) or not all(
        isinstance(each, Real) and 0 < float(each) < math.inf for each in samples
    ):
        raise InvalidArgument(f"samples_us of {row['contender']} must be a list of times above 0.")
    return np.log(np.array(samples[:: len(samples) // _MOST_SAMPLES + 1], float))


def _judge(a: dict[str, Any], b: dict[str, Any], threshold: float) -> dict[str, Any]:
    row = {"a_us": a["latency_us"], "b_us": b["latency_us"]}
    row |= dict.fromkeys(("ratio", "ratio_low", "ratio_high"), math.nan)
    if a["correct"] and not b["correct"]:
        return row | {"verdict": WRONG, "note": b.get("note") or "B is wrong."}
    old, new = _log_samples(a), _log_samples(b)
    if not a["correct"] or not len(old) or not len(new):
        note = "Untimed." if a["correct"] else "A is wrong."
        return row | {"verdict": INCONCLUSIVE, "note": note}
    # Hodges and Lehmann's estimate, with the interval of the rank-sum test: times are not normal.
    ratios = np.exp(np.sort(np.subtract.outer(new, old), axis=None))
    row["ratio"] = float(np.median(ratios))
    spread = math.sqrt(len(ratios) * (len(old) + len(new) + 1) / 12)
    outside = math.floor(len(ratios) / 2 - stats.norm.ppf((1 + CONFIDENCE) / 2) * spread)
    if outside < 0 or min(len(old), len(new)) < LEAST_SAMPLES:
        return row | {"verdict": INCONCLUSIVE, "note": f"Fewer than {LEAST_SAMPLES} samples."}
    low, high = float(ratios[max(outside - 1, 0)]), float(ratios[-max(outside, 1)])
    verdict = FASTER if high < 1 / (1 + threshold) else INCONCLUSIVE
    verdict = SLOWER if low > 1 + threshold else verdict
    return row | {"ratio_low": low, "ratio_high": high, "verdict": verdict, "note": ""}
