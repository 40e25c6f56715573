from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.estimates import cost_model, model_errors
from workbench.estimates.predict import crossovers
from workbench.formats.latency_table import read_latencies
from workbench.view import scale_out

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
REAL = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_real = pytest.mark.skipif(
    not REAL.is_dir(), reason="the public data is not beside the checkout"
)
LINKS = {"launch_us": 2, "hop_us": 1, "bandwidth": 100}


def ring_times(ranks=(2, 4, 8), launch=5, hop=0.7, bandwidth=300):
    """An all-gather's times, worked out apart from the model."""
    rows = [
        (n, size, launch + (n - 1) * (hop + size / n / bandwidth / 1000))
        for n in ranks
        for size in (4**power for power in range(4, 16))
    ]
    table = pd.DataFrame(rows, columns=["ranks", "bytes", "latency_us"])
    return table.assign(library="nccl", op="all_gather")


def test_a_described_fabric():
    table = wb.predict("all_reduce", LINKS, ranks=[4, 72], bytes=10**6).set_index(
        ["ranks", "contender"]
    )
    assert table.latency_us[4].to_dict() == {"oneshot": 33, "twoshot": 19, "ring": 23}
    assert table.latency_us[72, "ring"] == pytest.approx(2 + 142 + 20 * 71 / 72)
    assert table.busbw[4, "twoshot"] == pytest.approx(1000 / 19 * 1.5)
    assert set(table.topology) == {"estimate"} and not table.validated.any()
    assert table.error.between(0.05, 0.3).all() and "past 8 GPUs" in table.note[72, "ring"]
    shaped = wb.predict(
        "all_reduce_rmsnorm", LINKS, ranks=4, tokens=500, hidden=1000, algorithm="ring"
    )
    assert list(shaped.latency_us) == [23]


def test_one_shot_gives_way_where_its_bytes_cost_a_hop():
    table = crossovers(wb.Fabric(**LINKS), [2, 4, 72])
    exact = [np.inf, *(100_000 / ((n - 1) * (1 - 2 / n)) for n in (4, 72))]
    assert list(table["bytes"]) == pytest.approx(exact, rel=0.03)
    assert (table.low_bytes[1:] < table["bytes"][1:]).all() and table.high_bytes[1] > exact[1]


def test_the_formulas_are_the_emulators_counts(monkeypatch):
    assert "| 8 | twoshot | 2 | 7168 |" in scale_out.formulas_against_emulator([2, 8], 4096).data
    monkeypatch.setitem(cost_model._SUMS, "twoshot", cost_model._SUMS["ring"])
    with pytest.raises(wb.KernelFault, match="the emulator counts"):
        scale_out.formulas_against_emulator([4], 4096)


def test_the_root_of_a_large_broadcast_sends_as_little_as_in_a_ring():
    point = {"ranks": 4, "bytes": 1 << 17}
    sweep = wb.sweep("broadcast", backend="cpu", contenders=["workbench"], **point)
    formula = wb.predict("broadcast", LINKS, algorithm="ring", **point)
    assert sweep.wire_bytes[0] == pytest.approx(formula.wire_bytes[0], rel=0.01)


@pytest.mark.parametrize("operation", ["all_gather", "all_to_all", "all_reduce"])
def test_a_sweep_from_the_emulator_gives_what_the_formulas_do(operation):
    point = {"ranks": 4, "bytes": [4096, 1 << 17]}
    name, algorithm = (
        ("workbench/twoshot", "twoshot") if "reduce" in operation else ("workbench", "direct")
    )
    sweep = wb.sweep(operation, backend="cpu", contenders=[name], **point)
    counted = wb.predict(sweep, LINKS)
    formula = wb.predict(operation, LINKS, algorithm=algorithm, **point)
    assert list(counted.hops) == list(formula.hops) and set(counted.topology) == {"estimate"}
    assert counted.latency_us[1] == pytest.approx(formula.latency_us[1], rel=0.01)


MOE = {"backend": "cpu", "contenders": ["workbench"], "ranks": 2, "hidden": 128, "experts": 4}


def test_an_exchange_is_two_launches_and_two_hops_with_a_line_for_each_wire():
    sweep = wb.sweep("moe_exchange", **MOE, top_k=2, tokens=[1, 2, 4], wire=["native", "fp8"])
    table = wb.predict(sweep, LINKS)
    assert set(table.launches) == set(table.hops) == {2}
    assert list(table.latency_us) == pytest.approx(list(2 * 2 + 2 * 1 + sweep.wire_bytes / 1e5))
    lines = {line.get_label(): list(line.get_ydata()) for line in wb.plot(table).axes[0].lines}
    assert lines == {
        f"workbench, wire={wire}": list(rows.latency_us) for wire, rows in table.groupby("wire")
    }
    with pytest.warns(UserWarning, match="does not count launches"):
        wb.predict(sweep.drop(columns="launches"), LINKS)


def test_launches_that_send_nothing_add_no_hop():
    sweep = wb.sweep("moe_exchange", **MOE, top_k=2, tokens=2, layout=["by_rank", "by_expert"])
    assert wb.predict(sweep, LINKS)[["launches", "hops"]].values.tolist() == [[2, 2], [4, 2]]


@pytest.mark.parametrize(
    ("shape", "lines"),
    [
        ({"hidden": [64, 128, 256]}, 1),
        ({"tokens": [1, 2, 4], "hidden": [64, 128]}, 2),
        ({"tokens": [1, 2, 4], "dtype": ["bfloat16", "float32"]}, 2),
    ],
)
def test_a_line_joins_only_sizes(shape, lines):
    table = wb.predict("all_reduce", LINKS, ranks=4, algorithm="ring", **shape)
    assert [len(line.get_xdata()) for line in wb.plot(table).axes[0].lines] == [3] * lines


@pytest.mark.parametrize(
    ("experiment", "point", "cause"),
    [
        ("put_latency", {"nbytes": 8}, "whole loop"),
        ("expert_statistics", {"tokens": 2, "contenders": ["workbench"]}, "sends nothing"),
    ],
)
def test_what_the_model_cannot_estimate_is_refused(experiment, point, cause):
    sweep = wb.sweep(experiment, backend="cpu", ranks=2, **point)
    with pytest.raises(wb.InvalidArgument, match=cause):
        wb.predict(sweep, LINKS)


@settings(max_examples=8)
@given(st.floats(2, 20), st.floats(0.3, 3), st.floats(20, 900))
def test_a_fit_extends_to_ranks_that_it_has_not_seen(launch, hop, bandwidth):
    fabric = wb.Fabric.fit(ring_times((2, 4), launch, hop, bandwidth))
    truth = ring_times([72], launch, hop, bandwidth)
    table = wb.predict("all_gather", fabric, ranks=72, bytes=truth["bytes"], algorithm="ring")
    assert list(table.latency_us) == pytest.approx(list(truth.latency_us), rel=0.1)


def test_the_error_is_measured_on_rows_that_the_fit_did_not_see():
    times = ring_times()
    assert wb.Fabric.fit(times).accuracy.median < 0.01
    times.loc[times.ranks == 8, "latency_us"] *= 2
    table = wb.predict("all_gather", times, ranks=[8, 16], bytes=[4096, 1 << 40])
    assert table.error.tolist() == pytest.approx([0.5] * 8, abs=0.01)
    (validated,) = table[table.validated].itertuples()
    assert (validated.contender, validated.ranks, validated.bytes) == ("ring", 8, 4096)
    alone = wb.Fabric.fit(ring_times([8])).accuracy
    assert alone.median > 0.1 and not alone.held_out


def test_a_fit_to_large_messages_warns_for_small_ones():
    with pytest.warns(UserWarning, match="start at 16777216 bytes"):
        wb.predict("all_gather", ring_times().query("bytes > 5e6"), bytes=1024)


@needs_real
def test_the_errors_on_the_public_table():
    latencies = read_latencies(REAL / "multi-gpu-latency" / "h100_sxm.csv")
    groups, stored = (
        model_errors.summarise(latencies, "")["groups"],
        model_errors.stored()["groups"],
    )
    assert len(latencies) == 1881 and len(cost_model.Links._fields) == 6
    assert groups["NCCL"]["error"] < 0.13 and groups["other libraries, graph"]["error"] < 0.25
    for name, group in groups.items():
        for figure in ("rows", "error", "naive_error"):
            assert stored[name][figure] == pytest.approx(group[figure], abs=0.003)


@needs_real
@pytest.mark.parametrize(
    "name", ["aws_batch_allreduce", "aws_efa_allreduce", "superbench_allgather"]
)
def test_a_fit_to_a_real_log_follows_it(name):
    path = REAL / "nccl-tests" / f"{name}.log"
    last = wb.read_nccl_tests(path).iloc[-1]
    table = wb.predict(
        last.experiment, path, ranks=last.ranks, bytes=last["bytes"], algorithm="ring"
    )
    assert table.latency_us[0] == pytest.approx(last.latency_us, rel=0.15)


CLEAN = [
    "ranks,bytes,latency_us,op,version",
    "2,1024,5.25,alltoall,2.20",
    "8,2097152,1234.5,alltoall,2.20",
]
SAVED = {
    "clean": "\n".join(CLEAN),
    "titled": "\r\n".join(["\ufeffRun of 3 May,,", "", *CLEAN[:2], ",,,,", CLEAN[2], "Total,9,9"]),
    "German": "GPUs;Size (bytes);Latency (µs);Op;Version\n2;1.024;5,25;AllToAll;2.20\n"
    "8;2.097.152;1.234,5;all to all;2.20",
    "grouped": f'{CLEAN[0].upper()}\n2.0,"1,024",5.25,alltoall,2.20\n'
    '8,"2,097,152","1,234.5",alltoall,2.20',
    "noted": f'note,{CLEAN[0]}\n"two\nlines",{CLEAN[1]}\n,{CLEAN[2]}',
    "tabs": "\n".join(CLEAN).replace(",", "\t"),
    "joined": "\n".join(["Sizes,1024,2097152", *CLEAN[:2], CLEAN[0], CLEAN[2], "Measured in May"]),
    "semicolons in a note": "\n".join([f"{CLEAN[0]},env", *(f"{row},a=1;2" for row in CLEAN[1:])]),
    "aligned, grouped": "\n".join(CLEAN).replace(",", "  ").replace("2097152", "2,097,152"),
    "numpy": "# " + "\n".join(CLEAN),
    "aligned": "\n".join(f"  {line}" for line in CLEAN).replace(",", "   "),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    rows = read_latencies(tmp_path / "t.csv")[CLEAN[0].split(",")].values.tolist()
    assert rows == [
        [2, 1024, 5.25, "all_to_all", "2.20"],
        [8, 2097152, 1234.5, "all_to_all", "2.20"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("ranks,bytes,latency_ms\n2,8,1", "no column latency_us"),
        (
            "ranks,bytes,latency_us\n2,8,fast",
            "line 2: latency_us must be a time above 0, not 'fast'",
        ),
        ('ranks,bytes,latency_us,op\n2,8,1,"a\n2,16,1,a', "line 3: unexpected end"),
        ("ranks,bytes,latency_us\n2,8,-1", "must be a time above 0"),
        ("ranks,bytes,latency_us\n2.5,8,1", "ranks must be a whole number"),
        ("ranks,bytes,latency_us\n2,8,1,5", "more cells than the header"),
        ("ranks;bytes;latency_us\n2;8;1,500", "decimals or thousands"),
        ("ranks;bytes;latency_us\n2;1.000;1,5", "decimals or thousands"),
        ("ranks,gpus,bytes,latency_us\n2,2,8,1", "two columns for ranks"),
        ("ranks,bytes,latency_us\n1,8,1", "two ranks or more"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(wb.InvalidArgument, match=message):
        read_latencies(tmp_path / "t.csv")


TWO_SERIES = pd.concat([ring_times(), ring_times().assign(library="other")])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.predict("all_reduce", LINKS, ranks=73), "from 2 to 72"),
        (lambda: wb.predict("all_reduce", LINKS, bytes=8, tokens=1), "not both"),
        (lambda: wb.predict("all_to_all", LINKS, algorithm="ring"), "must be one of 'direct'"),
        (lambda: wb.predict("attention", LINKS), "has formulas for"),
        (lambda: wb.predict("all_reduce", {"bandwidth": 1}), "needs bandwidth, hop_us"),
        (lambda: wb.predict("all_reduce", LINKS | {"bandwidth": 0}), "GB/s above 0"),
        (lambda: wb.predict("all_reduce", LINKS | {"hop_us": np.nan}), "hop_us must be"),
        (lambda: wb.predict(wb.reference_results("all_reduce"), LINKS), "Only the emulator counts"),
        (lambda: wb.Fabric.fit(wb.reference_results("all_reduce")), "nothing about links"),
        (lambda: wb.Fabric.fit(TWO_SERIES), "several series.*library= nccl, other"),
        (lambda: wb.Fabric.fit(TWO_SERIES, library="mine"), "library must be one of"),
        (lambda: wb.Fabric.fit(ring_times().query("bytes < 5000")), "at least 4 sizes"),
        (lambda: wb.Fabric.fit(ring_times([2]).query("bytes < 1e5")), "show no bandwidth"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(wb.InvalidArgument, match=message):
        call()


def test_the_panel_shows_the_call_that_draws_its_plot():
    panel = scale_out.Panel(wb.Fabric(**LINKS))
    before = panel.picture.value
    panel.controls["ranks"].value = 72
    setup, drawing = panel.code.splitlines()
    exec(setup, names := {"wb": wb})
    assert eval(drawing, names).png() == bytes(panel.picture.value) != bytes(before)


def test_an_empty_message_on_a_fabric_without_fixed_costs_takes_no_time():
    table = wb.predict("all_reduce", {"bandwidth": 1, "hop_us": 0, "launch_us": 0}, tokens=0)
    assert set(table.latency_us) == set(table.algbw) == {0}
