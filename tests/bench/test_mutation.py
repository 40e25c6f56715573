"""`workbench check --mutants` runs all mutants, which takes minutes. These run a few."""

import re

import pytest

import workbench as wb
from workbench.checks import mutation
from workbench.checks.mutants import edited, mutants_of
from workbench.cli import check as command
from workbench.experiments import all_experiments
from workbench.runtime.cpu.program import SourceFiles
from workbench.runtime.files import KERNELS, cache_directory

SOURCES = SourceFiles({"k.cu": "first\nsecond", "device/memory.cuh": "verb"}, {})


def module(body, kind="entry"):
    return f'.visible .{kind} k()\n{{\n{body}\n}}\n.file 1 "k.cu"\n.file 2 "device/memory.cuh"'


@pytest.mark.parametrize(
    ("instruction", "mutated"),
    [
        ("@%p1 fence.acq_rel.sys;", {"", "@%p1 fence.acq_rel.gpu;"}),
        ("membar.gl;", {"", "membar.cta;"}),
        ("fence.proxy.alias;", {""}),
        (
            "st.release.sys.u32 [a], 1;",
            {"st.relaxed.sys.u32 [a], 1;", "st.release.gpu.u32 [a], 1;"},
        ),
        ("ld.relaxed.gpu.u32 b, [a];", {"ld.weak.u32 b, [a];", "ld.relaxed.cta.u32 b, [a];"}),
        ("atom.global.add.u32 b, [a], 1;", {"atom.cta.global.add.u32 b, [a], 1;"}),
        ("bar.red.or.pred p, 0, q;", {"mov.pred p, q;"}),
        ("barrier.cluster.arrive;", {"", "barrier.cluster.arrive.relaxed;"}),
        ("bar.warp.sync -1;", {""}),
        ("griddepcontrol.wait;", {""}),
        ("griddepcontrol.launch_dependents;", set()),
        ("st.global.u32 [a], 1;", set()),
        ("atom.shared.add.u32 b, [a], 1;", set()),
        ("st.relaxed.cta.u32 [a], 1;", {"st.weak.u32 [a], 1;"}),
    ],
)
def test_what_becomes_of_an_instruction(instruction, mutated):
    ptx = module(f".loc 1 1 0\n{instruction}")
    tried = [edits for mutant, edits in mutants_of(ptx, SOURCES).items() if not mutant.left_out]
    assert {edited(ptx, edits).splitlines()[3] for edits in tried} == mutated


def test_a_mutant_is_all_copies_of_the_line_that_calls_the_verb():
    call = ".loc 1 {0} 3\n.loc 2 1 5, function_name $L, inlined_at 1 {0} 3\nbar.sync 0;"
    mutants = mutants_of(module("\n".join(map(call.format, (1, 2, 1)))), SOURCES)
    copies = {mutant.line.text: len(edits) for mutant, edits in mutants.items()}
    assert copies == {"first": 2, "second": 1}


def test_every_communication_kernel_belongs_to_an_experiment():
    kernels = {path.stem: wb.Kernel.builtin(path.stem).parsed for path in KERNELS.rglob("*.cu")}
    talking = {
        name
        for name, source in kernels.items()
        for file, text in source.files.items()
        if not file.startswith(("device/", "protocols/"))
        and re.search(r"\bwb::(Comm|Port)\b", text)
    }
    listed = {name for each in all_experiments().values() for name in each.kernels}
    assert listed - {"moe_product"} == talking - {"latency"}  # which is empty


def test_the_check_catches_every_mutant_of_a_kernel(python):
    done = python("-m", "workbench", "check", "--mutants", "move_ll", "--schedules", "1")
    assert done.returncode == 0 and "4 of 4" in done.stdout, done.stdout + done.stderr[-2000:]


def test_mutants_of_the_verbs_are_caught_and_stay_out_of_the_cache():
    def run(pattern):
        return mutation.run_mutants(
            ["helix_reduce"], 3, 1, False, lambda mutant: re.search(pattern, mutant.line.text)
        )

    def files():
        return set((cache_directory() / "kernels").glob("*wb_helix_reduce.json"))

    run("comm.handshake")
    before = files()
    outcomes = run(r"Order::(release|acquire)|come before the releases")
    changes = {"release relaxed", "acquire relaxed", "scope narrowed", "barrier removed"}
    assert {each.mutant.change for each in outcomes} == changes
    assert all("Race on" in each.caught_by for each in outcomes)
    assert before and files() == before


def test_a_mutant_that_becomes_a_benign_pattern_is_noted_and_not_caught():
    def weak_handshake(mutant):
        return mutant.change == "access made weak" and "handshake());" in mutant.line.text

    outcomes = mutation.run_mutants(["helix_small"], 2, 1, False, weak_handshake)
    assert {(each.caught_by, each.note.pattern) for each in outcomes} == {(None, "lamport")}


def test_a_miss_is_named_and_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(mutation, "edited", lambda ptx, edits: ptx)
    assert not command._mutants(["ping"], 2, 1)
    printed = capsys.readouterr().out
    assert re.search(r"onesided/ping.cu:\d+ +barrier removed +MISSED: __syncthreads", printed)
    assert "0 of 2 mutants" in printed


def test_an_unknown_kernel_is_refused():
    with pytest.raises(wb.InvalidArgument, match="one_shot"):
        mutation.run_mutants(["one_shot"])
