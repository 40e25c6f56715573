import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

import workbench as wb
from workbench.cli.main import app

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sweep(factors, seed=0, noise=0.01, samples=21, **more):
    """A point for each factor, which scales its time."""
    random, rows = np.random.default_rng(seed), []
    for tokens, factor in enumerate(factors, 1):
        times = tokens * factor * random.lognormal(0, noise, samples)
        point = {"experiment": "all_reduce", "contender": "workbench", "ranks": 4, "tokens": tokens}
        figures = {"latency_us": np.median(times), "algbw": 1.0, "busbw": 1.0}
        place = {"device": "A GPU", "topology": "shared-gpu", "samples_us": times.tolist()}
        rows.append(point | {"bytes": tokens * 1024, "correct": True} | figures | place | more)
    return pd.DataFrame(rows)


def test_verdicts():
    after = sweep([1, 1.1, 0.9, 1.03, 1], seed=1)
    after.loc[4, "correct"] = False
    table = wb.compare(sweep([1] * 5), after.iloc[::-1])
    assert list(table.verdict) == ["inconclusive", "slower", "faster", "inconclusive", "wrong"]
    assert table.ratio[:4].tolist() == pytest.approx([1, 1.1, 0.9, 1.03], rel=0.015)
    assert wb.compare(sweep([1] * 5), after, threshold=0.01).verdict[3] == "slower"
    assert len(wb.plot(table).png()) > 5000


def test_samples_decide_and_not_medians():
    noisy = wb.compare(sweep([1], noise=0.5), sweep([1.2], seed=3, noise=0.5))
    few = wb.compare(sweep([1], samples=3), sweep([2], samples=3))
    assert noisy.ratio[0] > 1.1 and few.ratio[0] > 1.9
    assert noisy.verdict[0] == few.verdict[0] == "inconclusive" and "Fewer than 5" in few.note[0]
    spiked = sweep([1.1], seed=1)
    spiked.samples_us[0][:2] = [0.01, 500]
    assert wb.compare(sweep([1]), spiked).verdict[0] == "slower"


@given(st.integers(0, 999), st.floats(0.9, 1.1), st.integers(5, 30))
def test_it_agrees_with_the_rank_sum_test_and_is_symmetric(seed, factor, samples):
    a, b = sweep([1], seed, 0.05, samples), sweep([factor], seed + 1, 0.05, samples)
    forth, back = (wb.compare(*pair, threshold=0).iloc[0] for pair in ((a, b), (b, a)))
    p = stats.mannwhitneyu(a.samples_us[0], b.samples_us[0]).pvalue
    assert (
        forth.verdict == "inconclusive"
        if p > 0.013
        else p > 0.005 or forth.verdict != "inconclusive"
    )
    assert forth.ratio_low == pytest.approx(1 / back.ratio_high)


def test_on_stored_gpu_runs_it_is_quiet_for_the_same_code_and_flags_a_planted_slowdown():
    defaults, again, slowed, tuned = (
        wb.reference_results(f"tuning/{name}") for name in ("defaults", "again", "slowed", "tuned")
    )
    assert len(defaults) == 36
    assert (wb.compare(defaults, again).verdict != "inconclusive").mean() <= 1 / 20
    assert (wb.compare(defaults, slowed).verdict == "slower").mean() >= 0.9

    search = wb.reference_results("tuning/search")
    points = wb.compare(defaults, tuned).merge(search[["ranks", "tokens", "configuration"]])
    changed = points.configuration.map(bool)
    assert len(points) == len(defaults)
    assert "faster" in (verdicts := set(points.verdict[changed])) and "slower" not in verdicts
    # Where the defaults stayed, both sweeps ran the same code.
    assert (points.verdict[~changed] != "inconclusive").mean() <= 1 / 20


@pytest.mark.parametrize("column", ["device", "topology"])
def test_other_hardware_is_a_warning(column):
    with pytest.warns(UserWarning, match=f"differ in {column}.* against other"):
        assert len(wb.compare(sweep([1, 1]), sweep([1, 1], **{column: "other"}))) == 2


def test_points_and_contenders_are_matched():
    with pytest.warns(UserWarning, match=r"1 point\(s\) are only in B"):
        assert list(wb.compare(sweep([1]), sweep([1, 1])).tokens) == [1]
    both = pd.concat([sweep([1]), sweep([0.5], contender="mine")])
    table = wb.compare(both, both, contenders=("workbench", "mine"))
    assert (table.contender[0], table.verdict[0]) == ("workbench -> mine", "faster")


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (sweep([1], ranks=8), {}, "no point in common. A's ranks: 4. B's: 8"),
        (sweep([1], samples_us=None), {}, "No point has samples"),
        (sweep([1], samples_us="fast"), {}, "list of times"),
        (sweep([1], samples_us=[1, -1]), {}, "list of times"),
        (pd.concat([sweep([1])] * 2), {}, "B has two rows"),
        (sweep([1]).drop(columns="device"), {}, "B is not a sweep"),
        (None, {}, "B must be a sweep or a path"),
        (sweep([1]), {"threshold": 5}, "a fraction"),
        (sweep([1]), {"contenders": ("workbench", "x")}, "B has no contender 'x'"),
    ],
)
def test_bad_input(b, options, message):
    with pytest.raises(wb.InvalidArgument, match=message):
        wb.compare(sweep([1]), b, **options)


def test_the_command(tmp_path):
    def command(after, *options):
        wb.save_results(sweep([1, 1]), tmp_path / "a.json")
        wb.save_results(after, tmp_path / "b.json")
        words = ["compare", tmp_path / "a.json", tmp_path / "b.json", *options]
        return CliRunner().invoke(app, list(map(str, words)))

    assert command(sweep([1, 0.8], seed=1)).exit_code == 0
    assert command(sweep([1, 1.1], seed=1), "--threshold", 0.2).exit_code == 0
    assert command(sweep([1, 1], correct=False)).exit_code == 1
    files = "--plot", tmp_path / "p.png", "--out", tmp_path / "t.csv"
    done = command(sweep([1, 1.1], seed=1, device="Another"), *files)
    assert done.exit_code == 1 and "0 faster, 1 slower, 1 inconclusive" in done.stdout
    assert "Warning: A and B differ in device" in done.stderr
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert list(pd.read_csv(tmp_path / "t.csv").verdict) == ["inconclusive", "slower"]
    assert isinstance(command(sweep([1]), "--plot", "p.txt").exception, wb.InvalidArgument)


def test_a_table_without_samples_is_told_so_and_not_to_drop_rows():
    table = sweep([1, 1]).drop(columns=["samples_us", "bytes"]).assign(experiment="a_study")
    with pytest.raises(wb.InvalidArgument, match="A has no samples"):
        wb.compare(table, table)
