"""The custom ops, and what they know about each place in a graph where they are called."""

import ctypes
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from workbench.runtime.errors import InternalError, InvalidArgument, Unimplemented
from workbench.runtime.files import digest
from workbench.runtime.group import require_group
from workbench.runtime.torch_ops.forms import OBJECT, TENSOR, VALUE, Form, build, form_of, parts
from workbench.runtime.torch_ops.rehearsal import Made, rehearse

LIBRARY = torch.library.Library("workbench", "DEF")
# Every op claims to write its world's `order`, so none is dropped, merged or moved past another.
_PARAMETERS = "Tensor(a!) order, Tensor[] read, Tensor(b!)[] written, str site"
# torch's own graphs would take a workspace, made during their warm-up, for a leak.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)

_SITES: dict[str, "Site"] = {}
_OBJECTS: dict[int, tuple[weakref.ref[Any], int]] = {}  # by id, each with a serial number
_SERIALS = itertools.count()


class Site:
    """One traced call: all that is constant about it, and the way from an op's tensors to its own.

    It keeps no tensor or group alive.
    """

    def __init__(
        self, call: Any, arguments: Form, options: Form, names: Sequence[str], given: list[Tensor]
    ) -> None:
        self._call, self._arguments, self._options, self._names = call, arguments, options, names
        objects = [
            each for form in (arguments, options) for each in parts(form) if each[0] == OBJECT
        ]
        serials = [_remember(each[1], each[4]) for each in objects if each[4] is not None]
        named = dict(zip(inspect.signature(call).parameters, arguments[2], strict=False))
        named |= dict(zip(names, options[2], strict=True))
        if named.get("async_op", (VALUE, False)) != (VALUE, False):
            raise Unimplemented("A graph has one stream, so it cannot take async_op=True.")

        # A tensor that comes twice goes to the op once, so that a call in place stays in place.
        first = {id(tensor): place for place, tensor in reversed(list(enumerate(given)))}
        changed = {first[id(given[place])] for place in _written(call, named, objects)}
        self.read, self.written = tuple(sorted({*first.values()} - changed)), tuple(sorted(changed))
        passed = self.read + self.written
        self._places = [passed.index(first[id(tensor)]) for tensor in given]
        self.result, results = rehearse(
            lambda tensors: self._make(call.__wrapped__, tensors), [given[each] for each in passed]
        )
        self._made = {index: each for index, each in enumerate(results) if isinstance(each, Made)}
        made = itertools.count(len(given))
        # Of the result's tensors, among those that were given and then those that the op returns.
        self.sources = tuple(next(made) if isinstance(r, Made) else passed[r] for r in results)

        owner = _find(arguments[2][0][4])
        require_group(getattr(owner, "group", owner))
        # Free of ids, so that torch's cache of compiled graphs serves the next process too.
        forms = [(*each[:2],) for form in (arguments, options) for each in parts(form)]
        lengths = [
            len(each[2]) for form in (arguments, options) for each in parts(form) if each[2:]
        ]
        name = call.__qualname__.rpartition("<locals>.")[2].replace(".", "_").lower()
        self.op = name, _define(name, len(self._made))
        self.key = digest(self.op, forms, lengths, names, serials, self._places, results)
        _SITES[self.key] = self
        weakref.finalize(owner, _SITES.pop, self.key, None)

    def _make(self, call: Callable[..., Any], passed: Sequence[Tensor]) -> Any:
        tensors = [passed[place] for place in self._places]
        options = zip(self._names, build(self._options, tensors, _find), strict=True)
        return call(*build(self._arguments, tensors, _find), **dict(options))

    def run(self, passed: list[Tensor]) -> list[Tensor]:
        try:
            result = self._make(self._call, passed)
        except InvalidArgument:
            # Inductor takes `out=x.clone()` for `out=x`, which not every operation can do.
            written = {each.untyped_storage() for each in passed[len(self.read) :]}
            shared = [each.untyped_storage() in written for each in passed[: len(self.read)]]
            if not any(shared):
                raise
            apart = [
                each.clone() if copy else each for each, copy in zip(passed, shared, strict=False)
            ]
            result = self._make(self._call, apart + passed[len(self.read) :])
        tensors = []
        results: list[Tensor] = []
        if self._made:
            form_of(result, results)
        for index, made in self._made.items():
            tensor = results[index]
            if tensor.shape != tuple(size.given(passed) for size in made.shape):
                raise InternalError(
                    f"{self.op[0]} gave the shape {list(tensor.shape)}, which its graph does not "
                    "expect. Compile with dynamic=False."
                )
            # The compiler takes an op's results for its own, and will reuse their memory.
            tensors.append(tensor.clone() if made.borrowed else tensor)
        return tensors

    def imagine(self, passed: list[Tensor]) -> list[Tensor]:
        return [
            torch.empty([size.given(passed) for size in shape], dtype=dtype, device=device)
            for shape, dtype, device, _ in self._made.values()
        ]


@cache
def _define(name: str, results: int) -> str:
    """An overload for each number of results: an op that writes cannot return a list."""
    overload = f"results{results}"

    def kernel(method: Callable[[Site, list[Tensor]], list[Tensor]]) -> Callable[..., Any]:
        def run(order: Tensor, read: list[Tensor], written: list[Tensor], site: str) -> Any:
            made = method(_SITES[site], [*read, *written])
            return made[0] if results == 1 else tuple(made) or None

        return run

    full = f"{name}.{overload}"
    LIBRARY.define(f"{full}({_PARAMETERS}) -> ({', '.join(['Tensor'] * results)})", tags=_TAGS)
    LIBRARY.impl(full, kernel(Site.run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"workbench::{full}", kernel(Site.imagine), lib=LIBRARY)
    return overload


def _written(call: Any, named: dict[str, Form], objects: list[Form]) -> Iterator[int]:
    in_place = ("out", *getattr(call, "traced_writes", ()))
    forms = [form for name, form in named.items() if name in in_place or name.endswith("_out")]
    for _, kind, held, names, _ in objects:
        forms += [held[names.index(name)] for name in getattr(kind, "traced_writes", ())]
    return (each[1] for form in forms for each in parts(form) if each[0] == TENSOR)


def held_by_dynamo(identity: int) -> Any:
    """Dynamo passes on no object of ours, but it holds the one whose id it gave, and guards it."""
    return ctypes.cast(identity, ctypes.py_object).value


def _remember(kind: type, identity: int) -> int:
    if identity not in _OBJECTS:
        found = held_by_dynamo(identity)
        if not kind.__module__.startswith("workbench."):
            raise Unimplemented(f"It cannot take a {kind.__name__} there; pass torch tensors.")
        if type(found) is not kind or not vars(found):
            raise Unimplemented(f"Make its {kind.__name__} outside the compiled function.")
        _OBJECTS[identity] = weakref.ref(found, lambda _: _OBJECTS.pop(identity)), next(_SERIALS)
    return _OBJECTS[identity][1]


def _find(identity: int) -> Any:
    if identity not in _OBJECTS:
        raise InvalidArgument("A graph was run after an object that it uses was dropped.")
    return _OBJECTS[identity][0]()
