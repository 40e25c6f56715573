"""The code that only a GPU's timings reach, with a clock that the test sets."""

import pandas as pd
import pytest

import workbench as wb
from workbench.bench import moe_stages
from workbench.experiments import all_experiments
from workbench.view import article, helix_plots, moe_plots
from workbench.view.plots.sweep_plot import _panel_keys


@pytest.fixture
def stages(made_up_times):
    made_up_times([5.0, 7.0, 100.0, 18.0, 20.0, 7.0] * 2)
    return moe_stages.sweep_stages("deepseek-v3", ranks=2, tokens=[1, 3], backend="cpu")


def test_a_combine_is_what_it_adds_to_a_dispatch(stages):
    assert stages.correct.all()
    assert stages.latency_us.tolist() == [5, 7, 100, 11, 20] * 2
    assert (
        "add up to 143 µs. Dispatch and combine take 18.0" in moe_plots.stage_findings(stages).data
    )
    (axes,) = moe_plots.plot_stages(stages).axes
    assert max(bar.get_x() + bar.get_width() for bar in axes.patches) == 143


def test_a_wrong_layer_gets_no_time(monkeypatch):
    right = moe_stages.sweep_stages("mixtral", ranks=2, tokens=1, backend="cpu")
    monkeypatch.setattr(wb.moe.Layer, "routed_experts", lambda self, sent: sent.x)
    table = moe_stages.sweep_stages("mixtral", ranks=2, tokens=1, backend="cpu")
    assert not table.correct.any() and table.latency_us.isna().all()
    assert 0 < 10 * right.max_error.max() < table.max_error.min()


def test_a_layers_bar_is_its_time_over_its_own_floor():
    columns = ["model", "tokens", "contender", "latency_us", "weight_floor_us"]
    rows = [
        ("a", 1, "workbench", 30.0, 20.0),
        ("a", 4, "workbench", 100.0, 80.0),
        ("b", 1, "workbench", 20.0, 10.0),
        ("b", 1, "torch", 40.0, 10.0),
    ]
    table = pd.DataFrame(rows, columns=columns)
    figure = moe_plots.plot_layer(
        table.assign(ranks=1, weights="fp8", device="d", topology="shared-gpu")
    )
    heights = {each.get_title(): [bar.get_height() for bar in each.patches] for each in figure.axes}
    assert heights == {"a, fp8": [1.5, 1.25], "b, fp8": [2, 4]}
    assert [text.get_text() for text in figure.legends[0].texts] == ["workbench", "torch"]


def with_made_up_times(table):
    times = table["bytes"] / 1e3 + 2 + table.index % 3
    spread = {"latency_p10_us": 0.9 * times, "latency_p90_us": 1.1 * times}
    return table.assign(latency_us=times, busbw=table["bytes"] / times / 1e3, **spread)


@pytest.mark.parametrize("name", [*all_experiments(), "a user's own"])
def test_no_line_joins_rows_that_differ_in_more_than_their_size(name):
    if record := all_experiments().get(name):
        size, point = record.size, {each.name: each.default for each in record.parameters}
    else:
        size, point = "rows", {"ranks": 2, "rows": 1, "unroll": 4}
    for key in set(point) - {size}:
        rows = [
            {"experiment": name, "contender": "a", **point, key: value, size: n, "bytes": 8 * n}
            for value in (point[key], 2 * point[key] or 1)
            for n in (1, 2)
        ]
        table = pd.DataFrame(rows).assign(correct=True, device="d", topology="shared-gpu")
        assert _panel_keys(table) == [key]


def test_a_line_for_each_routing_and_entry_count():
    point = {"ranks": 2, "tokens": [1, 2], "hidden": 64, "routing": ["uniform", "hot"]}
    table = with_made_up_times(wb.sweep("moe_exchange", backend="cpu", **point))
    assert [line.get_label() for line in moe_plots.plot_skew(table).axes[0].lines] == point[
        "routing"
    ]
    run = article.Article("helix_all_to_all", backend="cpu", ranks=2, entries=[1, 2, 4], dim=64)
    figure = helix_plots.plot_channels(with_made_up_times(helix_plots.sweep_channels(run)))
    assert figure.axes[0].get_legend_handles_labels()[1] == ["1", "4"]


def test_a_notebook_goes_on_where_no_result_is_stored():
    run = article.Article("helix_all_to_all", backend="cpu", ranks=2, entries=1, dim=64)
    table = run.sweep("helix_all_to_all")
    assert "needs a GPU" in article.if_timed(wb.plot, run.timings(table, "nothing")).data
    assert article.if_timed(wb.plot, run.timings(table)).png()
