import sys
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from workbench.bench import peer_process
from workbench.bench.measure import Method
from workbench.bench.sweep import checked_grid
from workbench.experiments import find_experiment
from workbench.experiments.peers import libraries

OURS = ["workbench", "workbench/oneshot", "workbench/twoshot"]


def test_a_sweep_checks_every_point_and_times_only_on_a_gpu(backend):
    table = wb.sweep(
        "all_reduce_rmsnorm",
        backend=backend,
        contenders=[*OURS, "torch"],
        ranks=[2, 3],
        tokens=[0, 5],
        hidden=264,
        dtype=torch.bfloat16,
        samples=3,
    )
    assert len(table) == 2 * 2 * 4 and table.correct.all()
    assert set(table.dtype) == {"bfloat16"} and set(table["bytes"]) == {0, 5 * 264 * 2}
    if backend == "cpu":
        assert set(table.topology) == {"emulated"} and table.latency_us.isna().all()
        row = table.query("contender == 'workbench/oneshot' and ranks == 3 and tokens == 5")
        assert row.wire_bytes.item() == 2 * (5 * 264 * 2 + 8)
    else:
        row = table.query("contender == 'workbench' and ranks == 3 and tokens == 5").iloc[0]
        assert row.topology == "shared-gpu" and row.device == torch.cuda.get_device_name()
        assert row.algbw == pytest.approx(5 * 264 * 2 / row.latency_us / 1e3)
        assert row.busbw == pytest.approx(row.algbw * 4 / 3)
        assert len(row.samples_us) == 3 and row.latency_floor_us > 0 and row.copy_floor_us > 0


def test_a_wrong_contender_gets_no_time(backend):
    oneshot = wb.Kernel.builtin("oneshot")
    contenders = {
        "right": lambda world, x: wb.all_reduce(world, x, algorithm="twoshot"),
        "edited": oneshot.replace("launch.release_successor();", ""),
        "forgets a rank": lambda world, x: [sum(x[1:]) for _ in x],
        "returns nothing": lambda world, x: None,
        "stores nothing": oneshot.replace("epilogue.finish(", "if (step < 0) epilogue.finish("),
        "never sends": oneshot.replace("send(message.tile(0), current);", ""),
    }
    with wb.World(3, backend=backend, timeout=0.5) as world:
        table = wb.sweep("all_reduce", world=world, contenders=[contenders], tokens=2, hidden=64)
    table = table.set_index("contender")
    assert set(table.index[table.correct]) == {"right", "edited"}
    assert (table.latency_us.notna() == (table.correct & (backend == "cuda"))).all()
    assert "CollectiveTimeout" in table.note["never sends"]


@pytest.mark.parametrize("experiment", ["all_reduce", "all_gather"])
def test_a_lossy_kernel_passes_with_rtol_and_atol(backend, experiment):
    def through_fp8(world, x):
        return [
            own.to(torch.float8_e4m3fn).to(own.dtype) for own in getattr(wb, experiment)(world, x)
        ]

    def sweep(**lossy):
        contenders = ["workbench", {"fp8": through_fp8}]
        return wb.sweep(
            experiment, backend=backend, contenders=contenders, hidden=64, samples=1, **lossy
        )

    strict, lossy = sweep(), sweep(rtol=2**-4, atol=2**-10)
    assert strict.correct.tolist() == [True, False] and "rtol" not in strict
    assert lossy.correct.all() and set(lossy.rtol) == {2**-4}
    assert strict.max_error.tolist() == lossy.max_error.tolist()
    assert lossy.max_error[0] == 0 < lossy.max_error[1] and 0.5 < lossy.error_ratio[1] <= 1


def test_each_gpu_answers_for_its_own_ranks_messages(monkeypatch):
    def grid(gpus, nbytes, sizes=(80,) * 8):
        def memory(device):
            return 0, sizes[device.index] * 10**9

        monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
        world = SimpleNamespace(size=8, devices=[torch.device("cuda", each) for each in gpus])
        parameters = {"ranks": 8, "bytes": [8, nbytes]}
        return checked_grid(find_experiment("all_reduce"), parameters, world, "cuda")

    assert len(grid(range(8), 1 << 30)) == 2
    assert len(grid([3], 1 << 30)) == 2  # under torchrun
    for arguments in ([0] * 8, 1 << 30), (range(8), 8 << 30), (range(8), 1 << 30, [80] * 7 + [8]):
        with pytest.raises(wb.ResourceExhausted, match="at 8 ranks this backend takes"):
            grid(*arguments)


def test_a_dict_adds_to_the_built_in_contenders():
    table = wb.sweep("all_reduce", backend="cpu", hidden=8, contenders={"mine": wb.all_reduce})
    assert list(table.contender) == [
        *OURS,
        "workbench/staged",
        "workbench/registered",
        "torch",
        "mine",
    ]
    assert table.attrs["skipped"]["flashinfer/oneshot"] == "It needs a GPU."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token": 1}, "no parameter 'token'"),
        ({"tokens": "many"}, "tokens must be a whole number"),
        ({"tokens": []}, "at least one value"),
        ({"ranks": [2, 65]}, "from 1 to 64"),
        ({"dtype": "int3"}, "dtype must be one of"),
        ({"rtol": "1%"}, "rtol must be"),
        ({"atol": float("nan")}, "atol must be"),
        ({"mode": "fast"}, "mode must be one of"),
        ({"contenders": ["nobody"]}, "a contender must be one of"),
        ({"contenders": {"torch": print}}, "not in use"),
        ({"contenders": {"mine": 3}}, "must be a function or a Kernel"),
        ({"tokens": range(200), "hidden": range(1, 200)}, "at most 10000"),
        ({"tokens": 1 << 30}, "this backend takes"),
    ],
)
def test_bad_sweeps_are_refused(arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.sweep("all_reduce", backend="cpu", **arguments)


def test_a_peer_that_hangs_costs_only_its_own_rows(monkeypatch):
    hangs_at_two_tokens = """
import json, sys, time
job = json.load(sys.stdin)
for point in job["points"]:
    if point["tokens"] == 2 and "flashinfer/oneshot" in job["contenders"]:
        time.sleep(600)
    rows = [{"contender": name, "correct": True} for name in job["contenders"]]
    print("rows:" + json.dumps(rows), flush=True)
"""
    monkeypatch.setattr(peer_process, "COMMAND", [sys.executable, "-c", hangs_at_two_tokens])
    monkeypatch.setattr(peer_process, "SECONDS_A_POINT", 5.0)
    points, names = [{"tokens": n} for n in (1, 2, 3)], ["workbench", "flashinfer/oneshot"]
    record, method = find_experiment("all_reduce"), Method("graph", True, 1)
    with wb.World(2, backend="cpu") as world:
        with peer_process.measuring(record, world, points, names, method, 0) as arriving:
            verdicts = [[row["correct"] for row in rows] for rows in arriving]
    assert verdicts == [[True, True], [True, None], [True, True]]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["in_context", "cold", "eager"])
def test_the_other_modes(mode):
    table = wb.sweep("all_reduce", contenders=["workbench", "torch"], mode=mode, samples=3)
    assert (table.latency_us > 0).all() and ("host_us" in table) == (mode == "eager")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["all_reduce", "all_to_all"])
def test_a_plain_kernel_finds_room_beside_ranks_that_fill_the_gpu(name):
    method = {"mode": "in_context", "streams": "per-rank", "samples": 3, "calls": 4}
    table = wb.sweep(name, ranks=8, bytes=8 << 20, contenders=["workbench"], **method)
    assert table.correct.all() and set(table["mode"]) == {"in_context"}


@pytest.mark.gpu
def test_flashinfer_runs_beside_us_with_a_stream_for_each_rank(need):
    need(libraries.missing("all_reduce") is None, "FlashInfer")
    table = wb.sweep("all_reduce", ranks=2, tokens=8, samples=3).set_index("contender")
    for name in ("workbench", "flashinfer/oneshot", "flashinfer/twoshot"):
        assert table.correct[name] and table.streams[name] == "per-rank"


@pytest.mark.parametrize("run", [wb.sweep, wb.tune])
def test_asking_for_a_gpu_that_is_not_there_says_so(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(wb.Unimplemented):
        run("all_reduce", backend="cuda", ranks=2, tokens=1)
