"""Plans a recipe's calls at every size, and writes their launches' arguments as C++."""

import struct
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from workbench.exporting.recipes import Recipe
from workbench.runtime.backend.call import Call, Window
from workbench.runtime.backend.interface import HEADER_BYTES
from workbench.runtime.errors import InternalError
from workbench.runtime.jit.source import Parameter
from workbench.runtime.jit.variant import Variant
from workbench.runtime.launch.plan import recording
from workbench.runtime.world import World

_ALIGNMENT = 1024


class _Word(NamedTuple):
    """Eight bytes of a launch's arguments: `form` with `value + by_rank * rank` filled in."""

    form: str
    value: int = 0
    by_rank: int = 0


class Grid(NamedTuple):
    build: int
    threads: int
    cluster: int
    shared_bytes: int


@dataclass
class Launch:
    grid: Grid
    blocks: str
    signature: str
    workspace: str
    registered: str
    words: list[tuple[str, str]]  # each with its parameter's name


@dataclass
class Branch:
    """The sizes up to `last` that the branches before it leave."""

    last: int
    launches: list[Launch] = field(default_factory=list)
    tables: dict[str, list[int]] = field(default_factory=dict)  # for what is not linear in the size


class Planner:
    """`regions` are the parts of each rank's one workspace, and `builds` the kernels to compile."""

    def __init__(self, world: World, recipe: Recipe, names: dict[str, str]) -> None:
        self._world, self._recipe, self._names = world, recipe, names
        self._regions: dict[Hashable, int] = {"header": HEADER_BYTES}
        self._starts: dict[Hashable, Sequence[int]] = {}  # of regions that arguments point into
        self._builds: dict[Hashable, Variant] = {}
        self.widest: dict[Grid, int] = {}  # the most blocks that wait for each other
        calls: dict[str, list[list[Call]]] = {name: [] for name in recipe.functions}
        for size in range(recipe.most, -1, -1):  # downwards, so that no workspace has to grow
            named = recipe.at(size) | {
                name: each.values[0] for name, each in recipe.numbers.items()
            }
            for name, function in recipe.functions.items():
                with recording(world, launch=False) as launched:
                    function.run({each: named[each] for each in function.parameters})
                calls[name].insert(0, launched)
        self.functions = {name: list(self._branches(name, each)) for name, each in calls.items()}
        self.views = {name: self._pointer(each.tensors) for name, each in recipe.views.items()}

    @property
    def builds(self) -> list[Variant]:
        return list(self._builds.values())

    def layout(self) -> tuple[list[tuple[int, int]], int]:
        """Each region's offset and bytes, and the bytes of all."""
        regions, offset = [], 0
        for nbytes in self._regions.values():
            regions.append((offset, nbytes := nbytes + -nbytes % _ALIGNMENT))
            offset += nbytes
        return regions, offset

    def _branches(self, function: str, by_size: list[list[Call]]) -> Iterator[Branch]:
        # Ranks must agree on the size just where the package's signature depends on it.
        varies = len({call.plan.signature for calls in by_size for call in calls}) > 1
        signature = f"{zlib.crc32(f'{function} {self._recipe.summary}'.encode())}u"
        signature += f" + {self._recipe.size}" * (varies and bool(self._recipe.size))
        noted = [[self._note(call) for call in calls] for calls in by_size]

        def shape(size: int) -> list[Any]:
            return [
                (*fixed, [(name, w.form, w.by_rank) for name, w in words])
                for *fixed, words in noted[size]
            ]

        for _, alike in groupby(range(len(noted)), shape):
            sizes = list(alike)
            branch = Branch(sizes[-1])
            for index, (grid, workspace, registered, words) in enumerate(noted[sizes[0]]):
                texts = []
                for place, (name, word) in enumerate(words):
                    values = [noted[size][index][-1][place][1].value for size in sizes]
                    texts.append((name, self._text(word, values, sizes[0], branch)))
                _, blocks = texts.pop(0)
                branch.launches.append(
                    Launch(grid, blocks, signature, workspace, registered, texts)
                )
            yield branch

    def _text(self, word: _Word, values: list[int], first: int, branch: Branch) -> str:
        size, slope = self._recipe.size, values[1] - values[0] if len(values) > 1 else 0
        if values == [values[0] + slope * step for step in range(len(values))]:
            rest = values[0] - slope * first
            terms = [f"{slope}ll * {size}"] * bool(slope) + [str(rest)] * bool(rest)
        else:
            branch.tables[table := f"table{len(branch.tables)}"] = values
            terms = [f"{table}[{size} - {first}]"]
        terms += [f"{word.by_rank}ll * self.rank"] * bool(word.by_rank)
        return word.form.format(" + ".join(terms) or "0")

    def _note(self, call: Call) -> tuple[Grid, str, str, list[tuple[str, _Word]]]:
        plan, variant = call.plan, call.plan.variant
        key = variant.source.digest, variant.defines, variant.constants, variant.cluster
        self._builds.setdefault(key, variant)
        grid = Grid(
            list(self._builds).index(key), variant.threads, variant.cluster, variant.shared_bytes
        )
        waits = variant.source.context != "alone"
        self.widest[grid] = max(self.widest.get(grid, 0), plan.blocks * waits)
        workspace = registered = "NONE"
        if call.workspace:
            workspace = self._region(("workspace", plan.workspace_name), plan.workspace_bytes)  # type: ignore[attr-defined]
        if call.registered:
            registered = self._window(call.registered)
        words = [("blocks", _Word("{}", plan.blocks))]
        items: list[tuple[str, _Word]] = []
        parameters = variant.source.parameters
        for each, column in zip(parameters, call.arguments, strict=True):
            if each.is_list:
                place = len(parameters) + len(items)
                words.append((each.name, _Word("word({})", place | len(column[0]) << 32)))
                items += [
                    (f"{each.name}[{at}]", self._word(each, own))
                    for at, own in enumerate(zip(*column, strict=True))
                ]
            else:
                words.append((each.name, self._word(each, column)))
        return grid, workspace, registered, words + items

    def _word(self, parameter: Parameter, by_rank: Sequence[Any]) -> _Word:
        if parameter.name in self._recipe.numbers:
            return _Word(f"word({self._names[parameter.name]})")
        if isinstance(by_rank[0], Tensor) and by_rank[0].data_ptr():
            for name, argument in self._recipe.arguments.items():
                if by_rank[0].untyped_storage() is argument.tensors[0].untyped_storage():
                    offsets = [
                        a.data_ptr() - b.data_ptr()
                        for a, b in zip(by_rank, argument.tensors, strict=True)
                    ]
                    return _linear(f"address({self._names[name]}, {{}})", offsets)
            return _Word(f"address({self._pointer(by_rank)}, 0)")
        if parameter.is_float:
            by_rank = [
                struct.unpack("q", struct.pack(parameter.struct_code, own))[0] for own in by_rank
            ]
        return _linear(
            "word({})",
            [0 if own is None or isinstance(own, Tensor) else int(own) for own in by_rank],
        )

    def _pointer(self, tensors: Sequence[Tensor]) -> str:
        """To a place in a window, or in a tensor of the operation's own, which becomes a region."""
        address, storage = tensors[0].data_ptr(), tensors[0].untyped_storage()
        inside = (
            key
            for key, starts in self._starts.items()
            if 0 <= address - starts[0] < self._regions[key]
        )
        if (key := next(inside, None)) is None:
            self._region(key := storage.data_ptr(), storage.nbytes())
            self._starts[key] = [own.untyped_storage().data_ptr() for own in tensors]
        region, offset = self._region(key, 0), address - self._starts[key][0]
        return f"self.workspaces[self.rank] + {region}.offset + {offset}"

    def _window(self, window: Window) -> str:
        self._starts[window.bases[0]] = window.bases
        return self._region(window.bases[0], window.nbytes)

    def _region(self, key: Hashable, nbytes: int) -> str:
        self._regions[key] = max(self._regions.get(key, 0), nbytes)
        return f"REGION{list(self._regions).index(key)}"


def _linear(form: str, by_rank: list[int]) -> _Word:
    step = by_rank[1] - by_rank[0] if len(by_rank) > 1 else 0
    if by_rank != [by_rank[0] + step * rank for rank in range(len(by_rank))]:
        raise InternalError(
            f"An argument has the values {by_rank}, which no formula of the rank gives."
        )
    return _Word(form, by_rank[0], step)
