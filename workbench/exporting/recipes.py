"""What an exported header offers: its functions, and the tensors that they take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.collectives.all_reduce.api import all_reduce, all_reduce_rmsnorm
from workbench.collectives.helix.api import helix_all_to_all, helix_reduce
from workbench.moe import Exchange, draw_routing
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import per_rank
from workbench.runtime.world import World

Named = Mapping[str, Any]  # lists over the ranks


class Argument(NamedTuple):
    """A pointer. Its tensors have the most rows that a call may have."""

    tensors: list[Tensor]
    written: bool = False
    sized: bool = True  # whether a call takes as many rows as its size says
    optional: bool = False


class Number(NamedTuple):
    c_type: str
    values: list[Any]  # in the example, by rank


class Function(NamedTuple):
    parameters: Sequence[str]
    run: Callable[[Named], object]


@dataclass
class Recipe:
    summary: str
    functions: dict[str, Function]
    arguments: dict[str, Argument]
    numbers: dict[str, Number] = field(default_factory=dict)
    size: str = ""  # the name of the row count that each function takes, if there is one
    most: int = 0
    views: dict[str, Argument] = field(default_factory=dict)  # tensors inside the workspace
    example_views: dict[str, str] = field(default_factory=dict)  # which it passes as an argument

    def at(self, size: int) -> dict[str, list[Tensor]]:
        return {
            name: [own[:size] if each.sized else own for own in each.tensors]
            for name, each in self.arguments.items()
        }

    def run(self, tensors: Named) -> None:
        """Make the example's calls in the package."""
        named = dict(tensors)
        for name, number in self.numbers.items():
            named[name] = number.values if len(set(number.values)) > 1 else number.values[0]
        for function in self.functions.values():
            for name in self.example_views.keys() & function.parameters:
                named[name] = self.views[self.example_views[name]].tensors  # of an earlier call
            function.run({name: named[name] for name in function.parameters})


def _empty(world: World, dtype: torch.dtype, *shape: int) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for device in world.devices]


def of_all_reduce(
    world: World,
    dtype: torch.dtype,
    kernel: Kernel | None,
    *,
    hidden: int,
    max_tokens: int = 256,
    algorithm: str = "auto",
) -> Recipe:
    def run(named: Named) -> object:
        return all_reduce(world, **named, algorithm=algorithm, kernel=kernel)

    x, out = (_empty(world, dtype, max_tokens, hidden) for _ in range(2))
    arguments = {"x": Argument(x), "out": Argument(out, written=True)}
    summary = f"The sum of all ranks' x [tokens, {hidden}]. `out` may be `x`."
    return Recipe(
        summary, {"launch": Function([*arguments], run)}, arguments, {}, "tokens", max_tokens
    )


def of_all_reduce_rmsnorm(
    world: World,
    dtype: torch.dtype,
    kernel: Kernel | None,
    *,
    hidden: int,
    max_tokens: int = 256,
    algorithm: str = "auto",
) -> Recipe:
    def run(named: Named) -> object:
        return all_reduce_rmsnorm(world, **named, algorithm=algorithm, kernel=kernel)

    x, residual, out, summed = (_empty(world, dtype, max_tokens, hidden) for _ in range(4))
    arguments = {
        "x": Argument(x),
        "residual": Argument(residual, optional=True),
        "weight": Argument(_empty(world, dtype, hidden), sized=False),
        "out": Argument(out, written=True),
        "residual_out": Argument(summed, written=True),
    }
    numbers = {
        "eps": Number("float", [1e-6] * world.size),
        "weight_bias": Number("float", [0.0] * world.size),
    }
    summary = (
        f"The sum of all ranks' x [tokens, {hidden}] plus `residual`, and its RMS norm. `residual` "
        "may be null, and either output may be `x` or `residual`."
    )
    functions = {"launch": Function([*arguments, *numbers], run)}
    return Recipe(summary, functions, arguments, numbers, "tokens", max_tokens)


def _partials(
    world: World, dtype: torch.dtype, entries: int, dim: int, written: bool
) -> list[Argument]:
    shapes = (dtype, entries, world.size, dim), (torch.float32, entries, world.size, 2)
    return [Argument(_empty(world, *shape), written) for shape in shapes]


def of_helix_all_to_all(
    world: World, dtype: torch.dtype, kernel: Kernel | None, *, dim: int, max_entries: int = 256
) -> Recipe:
    def run(named: Named) -> object:
        o, stats, *out = named.values()
        return helix_all_to_all(world, o, stats, out=(out[0], out[1]), kernel=kernel)

    fields = [
        each
        for written in (False, True)
        for each in _partials(world, dtype, max_entries, dim, written)
    ]
    arguments = dict(zip(("partial_o", "softmax_stats", "o_out", "stats_out"), fields, strict=True))
    summary = (
        f"Trades partial_o [entries, ranks, {dim}] and softmax_stats [entries, ranks, 2], so that "
        "rank r gets [e, r] of rank p as its [e, p]. No two tensors may overlap."
    )
    return Recipe(
        summary, {"launch": Function([*arguments], run)}, arguments, {}, "entries", max_entries
    )


def of_helix_reduce(
    world: World, dtype: torch.dtype, kernel: Kernel | None, *, dim: int, max_entries: int = 256
) -> Recipe:
    fields = (
        *_partials(world, dtype, max_entries, dim, False),
        Argument(_empty(world, dtype, max_entries, dim), True),
    )
    arguments = dict(zip(("partial_o", "softmax_stats", "out"), fields, strict=True))
    function = Function([*arguments], lambda named: helix_reduce(world, **named, kernel=kernel))
    summary = (
        f"Trades partial_o [entries, ranks, {dim}] and merges it into out [entries, {dim}]. "
        "softmax_stats [entries, ranks, 2] has maxima and sums. No two tensors may overlap."
    )
    return Recipe(summary, {"launch": function}, arguments, {}, "entries", max_entries)


def of_moe_exchange(
    world: World,
    dtype: torch.dtype,
    kernel: Kernel | None,
    *,
    hidden: int,
    experts: int,
    top_k: int,
    max_tokens: int = 128,
) -> Recipe:
    sizes: dict[str, Any] = {"hidden": hidden, "experts": experts, "top_k": top_k, "dtype": dtype}
    exchange = Exchange(world, **sizes, max_tokens=max_tokens, in_flight=1, kernel=kernel)
    awaiting: list[Any] = []
    views: dict[str, Argument] = {}

    def dispatch(named: Named) -> None:
        awaiting.append(sent := exchange.dispatch(**named))
        for name in ("x", "ids", "weights", "source", "counts"):
            views[f"received_{name}"] = Argument(getattr(sent, name), sized=False)

    def combine(named: Named) -> None:
        exchange.combine(named["expert_outputs"], awaiting.pop(), out=named["out"])

    ids = [
        draw_routing(max_tokens, experts, top_k, "uniform", seed=rank, device=device)[0]
        for rank, device in enumerate(world.devices)
    ]
    arguments = {
        "x": Argument(_empty(world, dtype, max_tokens, hidden)),
        "ids": Argument(ids),
        "weights": Argument(_empty(world, torch.float32, max_tokens, top_k)),
        "expert_outputs": Argument(
            _empty(world, dtype, world.size, max_tokens, hidden), sized=False
        ),
        "out": Argument(_empty(world, dtype, max_tokens, hidden), written=True),
    }
    functions = {
        "dispatch": Function(["x", "ids", "weights"], dispatch),
        "combine": Function(["expert_outputs", "out"], combine),
    }
    summary = (
        f"dispatch sends x [tokens, {hidden}] to the ranks of its ids [tokens, {top_k}], among "
        f"{experts} experts. Rank p's rows are the first received_counts[p] of received_x[p]. "
        "combine adds up expert_outputs, which is laid out like received_x and already weighted. "
        "The two alternate, with the same `tokens`; ranks may differ in that."
    )
    as_arguments = {"expert_outputs": "received_x"}
    return Recipe(summary, functions, arguments, {}, "tokens", max_tokens, views, as_arguments)


BUILT_IN: dict[str, Callable[..., Recipe]] = {
    "all_reduce": of_all_reduce,
    "all_reduce_rmsnorm": of_all_reduce_rmsnorm,
    "helix_all_to_all": of_helix_all_to_all,
    "helix_reduce": of_helix_reduce,
    "moe_exchange": of_moe_exchange,
}


def of_kernel(
    world: World, kernel: Kernel, given: Sequence[Any], options: Mapping[str, Any]
) -> Recipe:
    """One launch, whose constants and null pointers are compiled in. `given` has been checked."""
    recipe = Recipe(f"The kernel {kernel.name}, for tensors no larger than in example.cu.", {}, {})
    values = dict(zip((each.name for each in kernel.parameters), given, strict=True))
    for each in kernel.parameters:
        value = values[each.name]
        if each.is_pointer and value is not None:
            tensors = per_rank(world, each.name, value, shared=not each.is_output)
            argument = Argument(tensors, each.is_output, sized=False)
            if each.is_symmetric:
                recipe.views[each.name] = argument
            else:  # copies, since a weight may be one tensor for all, and an output an input
                recipe.arguments[each.name] = argument._replace(
                    tensors=[own.clone() for own in tensors]
                )
        elif not each.is_pointer and not each.is_constant:
            c_type = (
                each.type.replace("wb::", "").replace("u32", "uint32_t").replace("u64", "uint64_t")
            )
            recipe.numbers[each.name] = Number(
                c_type, value if isinstance(value, list) else [value] * world.size
            )
    taken = [name for name in values if name in recipe.arguments or name in recipe.numbers]
    recipe.functions["launch"] = Function(
        taken, lambda named: kernel(world, *{**values, **named}.values(), **options)
    )
    return recipe
