"""Every experiment's kernels at a few sizes each: few enough calls for compute-sanitizer."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch

import workbench as wb
from workbench.bench.measure import compare_a_call
from workbench.experiments import all_experiments
from workbench.experiments.compare import compare
from workbench.experiments.record import Unavailable

_MOVES = [{"tokens": 200, "hidden": 7168}, {"tokens": 700, "hidden": 7168}]
_ROWS = [{"tokens": 1}, {"tokens": 700}]
# Beyond the check's points, which are sized for the emulator's narrow grids.
LARGER = {
    **dict.fromkeys(("all_reduce", "all_gather", "all_to_all", "broadcast"), _MOVES),
    **dict.fromkeys(("norm", "activation", "softmax", "quantize", "rope_write"), _ROWS),
    "reduce_scatter": _MOVES,
    "all_reduce_rmsnorm": [{"tokens": 1}, {"tokens": 30}, {"tokens": 301}],
    "all_reduce_rmsnorm_fp8": [{"tokens": 1}, {"tokens": 301}],
    "all_reduce_rmsnorm_fp8_groups": [{"tokens": 1}, {"tokens": 301}],
    "helix_all_to_all": [{"entries": 100}, {"entries": 1500}],
    "helix_reduce": [{"entries": 100}, {"entries": 1500}],
    "moe_product": [
        {"tokens": 9, "hidden": 7168, "outputs": 300},
        {"tokens": 70, "hidden": 2880, "outputs": 130, "weights": "fp8"},
    ],
    "moe_exchange": [{"tokens": 3}, {"tokens": 50, "wire": "fp8"}, {"tokens": 300}],
    "moe_exchange_rmsnorm": [{"tokens": 3}, {"tokens": 16}, {"tokens": 30}, {"tokens": 70}],
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(all_experiments()))
def test_our_contenders_match_the_oracle(name):
    record, checked = all_experiments()[name], 0
    ours = [each for each in record.contenders if each.tolerance is None]
    with wb.World(4, backend="cuda", timeout=60) as world:
        for sizes in (*record.check_points[:3], *LARGER.get(name, ())):
            (point,) = record.grid({**sizes, "ranks": 4})
            if point.get("transport") == "proxy":  # the sanitizer holds its copies back
                continue
            trial = record.trial(world, point)
            for contender in ours:
                with suppress(Unavailable):
                    setting = contender.settings(trial)[0]
                    assert compare_a_call(trial, setting, contender).wrong is None
                    checked += 1
    assert checked


SAME_BITS = {
    "all_gather",
    "all_to_all",
    "broadcast",
    "helix_all_to_all",
    "all_reduce",
    "reduce_scatter",
}


def tensors_in(result):
    if isinstance(result, torch.Tensor):
        return [result.cpu()]
    return [tensor for item in result or () for tensor in tensors_in(item)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(all_experiments()))
def test_the_emulator_agrees_with_the_gpu(name):
    """Moves and plain sums give the same bits. In the rest, the assembler may fuse operations."""
    record, compared = all_experiments()[name], 0
    with wb.World(4, backend="cpu") as emulated, wb.World(4, backend="cuda", timeout=60) as gpu:
        for sizes in record.check_points[:3]:
            (point,) = record.grid({**sizes, "ranks": 4})
            there = record.trial(gpu, point)
            inputs = {key: [each.cpu() for each in ranks] for key, ranks in there.inputs.items()}
            here = replace(record, make_inputs=lambda *_, made=inputs: made).trial(emulated, point)
            for contender in (each for each in record.contenders if each.tolerance is None):
                with suppress(Unavailable):
                    results = [contender.settings(trial)[0].run() for trial in (there, here)]
                    gpu.synchronize()
                    for trial, result in zip((there, here), results, strict=True):
                        assert compare(result, trial.expected, None).wrong is None
                    for ours, theirs in zip(*map(tensors_in, results), strict=True):
                        bits = [each.flatten().view(torch.uint8) for each in (ours, theirs)]
                        assert name not in SAME_BITS or torch.equal(*bits)
                    compared += 1
    assert compared
