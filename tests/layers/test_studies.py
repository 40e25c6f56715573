import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.bench import decode_step
from workbench.view.article import Article
from workbench.view.decode_study import DecodeStudy
from workbench.view.layer_study import DECODE_TOKENS, LayerStudy, stored_timings

LOSES = pytest.mark.xfail(strict=True, reason="in context, torch.compile wins at some small sizes")


def test_stored_kernels_are_near_the_copy_floor():
    table = stored_timings().fillna({"scales": ""})
    assert table.correct.all()
    for _, rows in table.groupby(["experiment", "scales"]):
        large = rows[rows.contender == "workbench"].sort_values("tokens").iloc[-1]
        assert large.copy_floor_us / large.latency_us >= 0.8


@pytest.mark.parametrize(
    "name",
    [
        *("quantize", "rope_write", "softmax"),
        pytest.param("activation", marks=LOSES),
        pytest.param("norm", marks=LOSES),
    ],
)
def test_a_stored_kernel_is_as_fast_as_torch_compile_when_decoding(name):
    table = stored_timings().fillna({"scales": ""})
    rows = table[(table.experiment == name) & (table.tokens <= DECODE_TOKENS)]
    times = rows.pivot_table("latency_us", ["scales", "tokens"], "contender")
    assert len(times) and (times.workbench <= times["torch.compile"]).all()


def test_the_panel_follows_its_controls():
    panel = LayerStudy(Article("norm", backend="cpu", ranks=1), False).panel()
    before = panel.picture.value
    panel.controls["tokens"].value = 2048
    assert panel.code == "study.plot_layer(ranks=4, tokens=2048)" and not panel.message.value
    assert panel.picture.value != before


def test_timed_steps_are_drawn_and_described(monkeypatch):
    made_up = {"model": "llama", "ranks": 2, "layers": 4, "requests": 1, "length": 8}
    made_up |= {"device": "none", "topology": "made up", "collectives": 9, "communication_us": 20}
    table = pd.DataFrame(
        {**made_up, "contender": name, "latency_us": us, "latency_p10_us": us, "latency_p90_us": us}
        for name, us in (("workbench/tensor", 200.0), (decode_step.UNFUSED, 212.0))
    )
    monkeypatch.setattr(DecodeStudy, "timings", table)
    study = DecodeStudy(Article("norm", backend="cpu", ranks=2), "llama", "tensor")
    assert "saves **12.0 µs** (5.7%), or 1.5 µs an all-reduce" in study.findings().data
    assert [bar.get_height() for bar in study.plot_steps().axes[0].patches] == [20, 180, 20, 192]
    assert study.panel().code == "study.plot_modes(model='llama', ranks=2)"


def test_a_sweep_of_steps_counts_and_checks(transformers, backend, monkeypatch, made_up_times):
    if backend == "cpu":
        made_up_times([200.0, 212.0, 20.0, 30.0])
    options = {"size": "small", "backend": backend, "samples": 1}
    table = decode_step.sweep_decode_step("llama", 2, "tensor", **options)
    assert table.correct.all() and table.collectives.tolist() == [5, 5]
    assert (table.communication_us > 0).all() and table.latency_us.notna().all()
    right = wb.layers.Decoder.logits
    monkeypatch.setattr(wb.layers.Decoder, "logits", lambda *x: torch.roll(right(*x), 1, 0))
    wrong = decode_step.sweep_decode_step("llama", 1, "tensor", **options)
    assert not wrong.correct.any() and wrong.latency_us.isna().all()
    assert 0 < 10 * table.max_error.max() < wrong.max_error.min()
    with pytest.raises(wb.InvalidArgument, match="no experts"):
        decode_step.sweep_decode_step("llama", 1, "expert", **options)
