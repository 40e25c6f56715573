"""Arguments by name, constants, enums, configurations, and the names that were released."""

import logging
import re
import sys
import textwrap
from types import ModuleType

import pytest
import torch

import workbench as wb
from workbench.collectives.all_reduce import config
from workbench.runtime.backend.interface import Budget
from workbench.runtime.files import KERNELS
from workbench.runtime.jit import aliases, builtin
from workbench.runtime.launch.plan import Share

SCALE = """
__global__ void scale(const float* x, float* out, int count, wb::Constant<int> factor) {
  if (threadIdx.x < count) out[threadIdx.x] = x[threadIdx.x] * factor;
}"""


def rows(world, value):
    return [torch.full((4,), value, device=device) for device in world.devices]


def plan_scale(world, **constants):
    kernel = wb.Kernel(SCALE)
    return kernel.plan(world, kernel.variant(world, 32, constants=constants), 1)


def test_arguments_are_bound_by_name_in_any_order(backend):
    with wb.World(2, backend=backend) as world:
        plan_scale(world, factor=3).launch(
            count=[4, 2], out=(out := rows(world, 0.0)), x=rows(world, 2.0)
        )
        assert [own.tolist() for own in out] == [[6, 6, 6, 6], [6, 6, 0, 0]]


@pytest.mark.parametrize(
    ("constants", "arguments", "message"),
    [
        ({"factor": 2, "factr": 2}, {"count": 4}, "has no constant `factr`; it has factor"),
        ({}, {"count": 4}, "got no value for `factor`"),
        ({"factor": 2}, {"cuont": 4}, "has no parameter `cuont`"),
        ({"factor": 2}, {}, "got nothing for `count`"),
        ({"factor": 2}, {"count": 4, "factor": 3}, "got `factor` twice"),
    ],
)
def test_a_wrong_name_is_refused_before_the_launch(constants, arguments, message):
    with wb.World(1, backend="cpu") as world:
        out = rows(world, 0.0)
        with pytest.raises(wb.InvalidArgument, match=message):
            plan_scale(world, **constants).launch(x=rows(world, 1.0), out=out, **arguments)
        assert not out[0].any()


def test_a_users_constant_is_passed_like_a_number(backend):
    with wb.World(2, backend=backend) as world:
        kernel, x, out = wb.Kernel(SCALE), rows(world, 1.0), rows(world, 0.0)
        for factor in (2, 5):
            kernel(world, x, out, 4, factor)
            assert all(own.eq(factor).all() for own in out)
        with pytest.raises(wb.InvalidArgument, match="all ranks have one value"):
            kernel(world, x, out, 4, [1, 2])


@pytest.fixture
def copy(monkeypatch):
    """The example of docs/developing.md."""
    page = (KERNELS.parent / "docs/developing.md").read_text()
    code = textwrap.dedent(re.search(r"   ```python\n(.*?)   ```", page, re.S)[1])
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    exec(code, vars(module))
    return module.copy


def test_one_declaration_gives_the_eager_call_its_repeat_and_its_custom_op(backend, copy):
    with wb.World(2, backend=backend) as world:
        x, out = rows(world, 0.0), rows(world, 0.0)
        for step in range(4):
            x[1].fill_(step)
            assert copy(world, x, out=out)[1].eq(step).all()
        assert [type(each).__name__ for each in world.repeats.values()] == ["_Repeat"]
        compiled = torch.compile(lambda: copy(world, x)[1] + 1, fullgraph=True, backend="aot_eager")
        assert compiled().eq(4).all() and hasattr(torch.ops.workbench, "copy")


def test_an_enum_is_read_from_the_kernels_source():
    halves = builtin.enum_in("moe/slot.cuh", "Halves")
    assert {each.name: each.value for each in halves} == {"SEND": 1, "RECEIVE": 2, "BOTH": 3}


def test_a_choice_needs_no_world_and_prints_its_rule():
    share = Share(8, Budget(16, 512, 8), 1 << 24)
    for tokens, kernel, why in (
        (1, "oneshot", "extra bytes cost less"),
        (16, "twoshot", "second hop costs less"),
    ):
        dtypes = torch.bfloat16, torch.bfloat16
        problem = config.Problem("all_reduce_rmsnorm", "auto", tokens * 7168, 7168, *dtypes, True)
        (chosen,) = config.choose(share, problem)
        assert [chosen] == config.choose(share, problem)
        assert str(chosen).startswith(f"{kernel}, {chosen.blocks} blocks of") and why in str(chosen)


def test_each_new_plan_is_logged(caplog):
    with wb.World(2, backend="cpu") as world, caplog.at_level(logging.DEBUG, "workbench"):
        for _ in range(2):
            wb.all_reduce(world, rows(world, 1.0), algorithm="twoshot")
    (line,) = caplog.messages
    assert line.startswith("all_reduce: twoshot, ") and line.endswith("the call asked for it")


def test_compile_rejects_a_broken_edit():
    oneshot = wb.Kernel.builtin("oneshot")
    oneshot.replace("launch.release_successor();", "").compile()
    with pytest.raises(wb.CompileError, match=r"oneshot\.cu:\d+.*no_such_verb"):
        oneshot.replace("comm.handshake();", "comm.no_such_verb();").compile()


def test_old_names_of_kernels_and_files_resolve():
    assert all((KERNELS / new).is_file() for new in aliases.PATHS.values())
    assert wb.Kernel.builtin("move_tagged") is wb.Kernel.builtin("move_ll")
    edited = wb.Kernel.builtin("oneshot").replace(
        "sum = {};", "sum = { };", file="collectives/tiles.cuh"
    )
    assert "sum = { };" in edited.parsed.files["collectives/all_reduce/tiles.cuh"]


def test_a_kernel_in_the_old_words_passes_the_check():
    kernel = wb.Kernel("""
    #include "collectives/runs.cuh"
    __global__ void shift(wb::Launch launch, const float* x, float* out) {
      launch.wait_for_predecessor();
      launch.release_successor();
      wb::Comm comm = launch.enter();
      comm.greet();
      comm.put((comm.rank() + 1) % comm.size(), comm.buffer<float>(), x, 4);
      comm.meet();
      comm.get(out, comm.buffer<float>(), 4);
      comm.leave();
    }""")

    def calls(world):
        kernel(world, [torch.full((4,), float(rank)) for rank in range(2)], out := rows(world, 0.0))
        return out

    wb.check(calls, oracle=lambda: [torch.ones(4), torch.zeros(4)], ranks=2).require()
