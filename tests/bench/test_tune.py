import json
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.bench import tune as tuner
from workbench.collectives.all_reduce import config
from workbench.experiments import find_experiment
from workbench.runtime.backend.interface import Budget
from workbench.runtime.backend.processes import Processes
from workbench.runtime.groups import tuning
from workbench.runtime.jit import builtin
from workbench.runtime.launch.plan import LAUNCHED, Share

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FUSED, HIDDEN = "all_reduce_rmsnorm", 256  # on the emulator, all of its layouts share one build


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.FILE_VARIABLE, str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def launch_of(run):
    """The kernel, blocks and elements of the first launch that `run` makes."""
    token = LAUNCHED.set(calls := [])
    try:
        run()
    finally:
        LAUNCHED.reset(token)
    plan = calls[0].plan
    return (
        plan.variant.source.name.rpartition("_")[2],
        plan.blocks,
        calls[0].tensors(0)["x"].numel(),
    )


@pytest.fixture
def clock(monkeypatch):
    """Lets the emulator be tuned: clock(cost) times a launch as cost(kernel, blocks, tokens)."""

    def install(cost):
        class Timed:
            def __init__(self, world, setting, *_):
                kernel, blocks, elements = launch_of(setting.run)
                self.result, self.median = setting.run(), cost(kernel, blocks, elements // HIDDEN)

            def sample(self):
                pass

        monkeypatch.setattr(tuner, "_timed", Timed)

    return install


def tune(experiment=FUSED, **more):
    return wb.tune(experiment, **{"backend": "cpu", "ranks": 2, "hidden": HIDDEN} | more)


def auto(world, tokens, hidden=HIDDEN, **options):
    x = [torch.ones(tokens, hidden, dtype=torch.bfloat16) for _ in world.devices]
    weight = torch.ones(hidden, dtype=torch.bfloat16)
    return launch_of(lambda: wb.all_reduce_rmsnorm(world, x, weight, **options))[:2]


def twoshot_from_13(kernel, blocks, tokens):
    return 10 + (tokens - 12.5) * (0.2 if kernel == "oneshot" else -0.2) * (tokens > 12)


def test_auto_uses_the_winner_only_where_it_was_tuned(clock):
    clock(lambda kernel, blocks, tokens: 5 if (kernel, blocks) == ("twoshot", 8) else 10)
    with wb.World(2, backend="cpu") as world:
        default = auto(world, 16)
        (row,) = tune(world=world, tokens=16).itertuples()
        assert (row.default_us, row.latency_us, row.speedup, row.rejected) == (10, 5, 2, 0)
        assert auto(world, 16) == ("twoshot", 8) != default
    with wb.World(2, backend="cpu") as world:
        assert auto(world, 16) == ("twoshot", 8)
        assert auto(world, 16, algorithm="oneshot") == default
        assert auto(world, 17)[0] == auto(world, 16, hidden=128)[0] == "oneshot"
    with wb.World(3, backend="cpu") as world:
        assert auto(world, 16)[0] == "oneshot"
    with wb.World(2, backend="cpu") as world:
        world.backend.device_name = "another device"
        assert auto(world, 16) == default


def test_the_threshold_is_narrowed_and_holds_between_tuned_sizes(clock):
    clock(twoshot_from_13)
    table = tune(tokens=[8, 16, 32])
    assert list(table.tokens[table.search == "threshold"]) == [12, 13, 14]
    with wb.World(2, backend="cpu") as world:
        chosen = {tokens: auto(world, tokens)[0] for tokens in (10, 12, 15, 20, 33)}
    assert [tokens for tokens in chosen if chosen[tokens] == "twoshot"] == [15, 20]


@pytest.mark.parametrize("times", [[9.8] * 99, [5] * 3 + [10] * 99], ids=["slight", "lucky"])
def test_the_defaults_stay_unless_clearly_and_repeatedly_beaten(clock, times):
    record = replace(find_experiment(FUSED), configurations=lambda _: [{"algorithm": "twoshot"}])
    left = iter(times[1:])
    clock(lambda kernel, *_: next(left) if kernel == "twoshot" else 10)
    (row,) = tune(record, tokens=2).itertuples()
    assert (row.configuration, row.latency_us, row.default_us) == ({}, 10, 10)


def test_a_fast_but_wrong_configuration_never_wins(clock):
    def wrong_in_two_shots(world, x, weight, **options):
        result = wb.all_reduce_rmsnorm(world, x, weight, **options)
        if world.tuning._trying[0].get("algorithm") == "twoshot":
            result.normed[1][0, 0] += 1
        return result

    clock(lambda kernel, *_: 1 if kernel == "twoshot" else 10)
    record = replace(find_experiment(FUSED), operation=wrong_in_two_shots)
    (row,) = tune(record, tokens=2).itertuples()
    assert row.configuration == {} and row.rejected == row.tried // 2
    assert "twoshot" in row.note and "out[1] is wrong in 1 of" in row.note
    assert 0 < row.max_error < 0.1 and row.error_ratio <= 1  # those of the right ones


def test_an_interrupt_keeps_what_was_found_and_the_next_call_goes_on(clock, file):
    def interrupted_at_4(kernel, blocks, tokens):
        if tokens == 4:
            raise KeyboardInterrupt
        return 5 if kernel == "twoshot" else 10

    clock(interrupted_at_4)
    with pytest.raises(KeyboardInterrupt):
        tune(tokens=[1, 2, 4])
    assert [entry["size"] for entry in json.loads(file.read_text())["entries"]] == [1, 2]
    clock(lambda kernel, *_: 6 if kernel == "twoshot" else 10)
    table = tune(tokens=[1, 2, 4])
    assert list(table.search) == ["earlier", "earlier", "full"]
    assert list(table.latency_us) == [5, 5, 6]
    assert list(tune(tokens=1, again=True).latency_us) == [6]


@pytest.mark.gpu
def test_a_real_search_survives_a_signal_and_a_damaged_file(file):
    sizes, ended = {"tokens": [1, 2, 3, 4], "hidden": 2880}, threading.Event()

    def interrupt_once_a_point_is_kept():
        while not ended.wait(0.01):
            if file.exists():
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with wb.World(2, backend="cuda") as world:
        threading.Thread(target=interrupt_once_a_point_is_kept).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                wb.tune(FUSED, world=world, **sizes)
        finally:
            ended.set()
        searches = list(wb.tune(FUSED, world=world, **sizes).search)
    assert (searches[0], searches[-1]) == ("earlier", "full")
    file.write_text(file.read_text()[:-20])
    with pytest.warns(UserWarning, match="It is ignored"):
        assert wb.sweep(FUSED, ranks=2, contenders=["workbench"], **sizes).correct.all()


def test_the_plain_all_reduce_can_be_tuned_to_go_in_steps(clock):
    offered = [{"algorithm": name} for name in ("oneshot", "staged")]
    record = replace(find_experiment("all_reduce"), configurations=lambda _: offered)
    clock(lambda kernel, *_: 5 if kernel == "staged" else 10)
    tune(record, tokens=2)
    with wb.World(2, backend="cpu") as world:
        x = [torch.ones(4, HIDDEN // 2, dtype=torch.bfloat16)] * 2
        assert launch_of(lambda: wb.all_reduce(world, x))[0] == "staged"


def test_a_layout_without_room_gives_way_to_the_default_rules(clock, monkeypatch):
    clock(lambda kernel, blocks, tokens: 5 if (kernel, blocks) == ("twoshot", 8) else 10)
    tune(tokens=16)
    with wb.World(2, backend="cpu") as world:
        monkeypatch.setattr(world.backend, "resident_blocks", lambda *_: 4)
        assert auto(world, 16) == ("twoshot", 4)


DAMAGE = {
    "is damaged": lambda text: text[: len(text) // 2],
    "checksum is wrong": lambda text: text.replace("twoshot", "oneshot"),
    "has version 3": lambda text: text.replace('"version": 2', '"version": 3'),
    "is something else": lambda text: "[1, 2]",
}


@pytest.mark.parametrize("warning", DAMAGE)
def test_a_bad_file_is_ignored_with_a_warning_and_then_set_aside(clock, file, warning):
    clock(lambda kernel, *_: 5 if kernel == "twoshot" else 10)
    tune(tokens=1)
    file.write_text(damaged := DAMAGE[warning](file.read_text()))
    with pytest.warns(UserWarning, match=f"{warning}.* It is ignored"):
        world = wb.World(2, backend="cpu")
    with world:
        assert auto(world, 1)[0] == "oneshot"
        tune(world=world, tokens=1)
    assert file.with_suffix(".json.old").read_text() == damaged
    file.write_text(json.dumps(json.loads(file.read_text()), indent="\t"), "utf-16", newline="\r\n")
    with wb.World(2, backend="cpu") as world:
        assert auto(world, 1)[0] == "twoshot"


def edit(monkeypatch, name, old, new):
    """As if that built-in kernel's file had been edited."""
    edited, source = wb.Kernel.builtin(name).replace(old, new).parsed, builtin.source
    monkeypatch.setattr(builtin, "source", lambda own: edited if own == name else source(own))


def test_only_a_change_to_its_own_kernels_code_outdates_an_entry(clock, file, monkeypatch):
    clock(lambda kernel, *_: 5 if kernel == "twoshot" else 10)
    tune(tokens=1)
    edit(monkeypatch, "move_ll", "index % units", "index % units + 1")
    edit(monkeypatch, "twoshot", "__global__", "// A comment.\n__global__")
    with wb.World(2, backend="cpu") as world:
        assert auto(world, 1)[0] == "twoshot"
    edit(monkeypatch, "twoshot", "terms + term_packs", "terms + term_packs + 32")
    with pytest.warns(UserWarning, match="1 of the 1 entries .* code of twoshot has changed"):
        world = wb.World(2, backend="cpu")
    with world:
        assert auto(world, 1)[0] == "oneshot"
        tune(world=world, tokens=2)
    assert [entry["size"] for entry in json.loads(file.read_text())["entries"]] == [1, 2]


def test_a_file_of_version_1_is_used_and_loses_nothing(clock, file):
    clock(lambda *_: 10)
    text = Path(__file__).with_name("tuning_version_1.json").read_text()
    file.write_text(text)
    with wb.World(2, backend="cpu") as world:
        assert auto(world, 16) == ("twoshot", 8)
        tune(world=world, tokens=1)
    stored = json.loads(file.read_text())
    assert stored["version"] == 2
    assert stored["entries"][1:] == [each | {"kernels": {}} for each in json.loads(text)["entries"]]
    file.write_text(text.replace(json.loads(text)["kernel_source_hash"], "0" * 24))
    with pytest.warns(UserWarning, match="outdated"), wb.World(2, backend="cpu") as world:
        assert auto(world, 16)[0] == "oneshot"


def test_two_tuners_add_to_one_file_and_sweeps_name_it(clock, file):
    clock(lambda *_: 10)
    with wb.World(2, backend="cpu") as one, wb.World(2, backend="cpu") as other:
        tune(world=one, tokens=1)
        table = tune(world=other, tokens=2)
    stored = json.loads(file.read_text())
    assert [entry["size"] for entry in stored["entries"]] == [1, 2]
    assert table.attrs["environment"]["tuning"] == stored["checksum"]


def test_all_processes_take_the_first_ones_table(clock, file):
    clock(lambda kernel, *_: 5 if kernel == "twoshot" else 10)
    tune(tokens=1)
    entries = json.loads(file.read_text())["entries"]
    file.write_text("on this node it is damaged")
    with pytest.warns(UserWarning), wb.World(2, backend="cpu") as world:
        second = Processes(1.0)
        second.rank, second.rendezvous = 1, lambda topic, own=None: [entries, own]
        world.tuning = tuning.Tuning(world.backend, second, world.groups)
        assert auto(world, 1)[0] == "twoshot"


@pytest.mark.parametrize("experiment", ["all_reduce", FUSED])
def test_every_configuration_is_right(backend, experiment, file):
    shapes = (
        {"tokens": [1, 70], "hidden": 2880} if backend == "cuda" else {"tokens": 3, "hidden": 512}
    )
    table = wb.tune(experiment, backend=backend, ranks=3, **shapes)
    assert table.tried.max() > 5 and not table.rejected.any(), list(table.note)
    assert file.exists() == table.latency_us.notna().all() == (backend == "cuda")
    assert not (table.latency_us > table.default_us).any()


def test_layouts_fit_a_gpus_share():
    share = Share(8, Budget(16, 512, 8), 0, resident=lambda _: 24)
    problem = config.Problem(FUSED, "auto", 64 * 7168, 7168, torch.bfloat16, torch.bfloat16, True)
    layouts = [each for each in config.configurations(share, problem) if "threads" in each]
    assert len(layouts) == len({str(each) for each in layouts}) > 10
    for each in layouts:
        assert each["cluster"] * each["clusters"] <= 24 and each["threads"] <= 512
        assert each["cluster"] * each["threads"] * each["packs"] * 8 >= 7168


@pytest.mark.parametrize(
    ("experiment", "arguments", "message"),
    [
        ("broadcast", {}, "nothing to tune. These do: all_reduce, all_reduce_rmsnorm"),
        ("all_reduce", {"op": "max"}, "nothing to tune with these"),
        (FUSED, {"tokens": 0}, "nothing to tune with these"),
        (FUSED, {"bytes": 1024}, "give tokens"),
        (FUSED, {"token": 1}, "no parameter 'token'"),
        (FUSED, {"streams": "many"}, "streams must be"),
    ],
)
def test_bad_arguments(experiment, arguments, message):
    with pytest.raises(wb.InvalidArgument, match=message):
        tune(experiment, **arguments)


def test_a_file_that_cannot_be_written_is_named(clock, file, monkeypatch):
    clock(lambda *_: 10)
    file.write_text("")
    monkeypatch.setenv(tuning.FILE_VARIABLE, str(file / "below.json"))
    with pytest.raises(wb.InvalidArgument, match=r"Cannot write .*below\.json"):
        tune(tokens=1)
