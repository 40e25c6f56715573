"""Splits arguments and results into tensors and a form, which is constant. Dynamo traces this."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

# (TENSOR, place), (VALUE, value), (SEQUENCE, type, forms), or (OBJECT, type, forms, names, id) with
# the forms of its named attributes. An object without an id is nothing but those.
Form = tuple[Any, ...]
TENSOR, VALUE, SEQUENCE, OBJECT = "tensor", "value", "sequence", "object"


def form_of(value: Any, tensors: list[Tensor]) -> Form:
    """Adds the tensors in `value` to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return TENSOR, len(tensors) - 1
    if isinstance(value, (bool, int, float)):
        return VALUE, guard_scalar(value)
    if value is None or isinstance(value, (str, torch.dtype)):
        return VALUE, value
    kind = type(value)
    if isinstance(value, (list, tuple)):
        return SEQUENCE, kind, tuple([form_of(each, tensors) for each in value])
    names = getattr(kind, "traced_reads", ()) + getattr(kind, "traced_writes", ())
    forms = tuple([form_of(getattr(value, name), tensors) for name in names])
    is_record = len(names) > 0 and len(names) == len(getattr(kind, "__match_args__", ()))
    return OBJECT, kind, forms, names, None if is_record else id(value)


def build(form: Form, tensors: Sequence[Tensor], find: Callable[[int], Any] | None = None) -> Any:
    """The value again, with other tensors. `find` gives the object that has an id."""
    if form[0] == TENSOR:
        return tensors[form[1]]
    if form[0] == VALUE:
        return form[1]
    kind, items = form[1], [build(each, tensors, find) for each in form[2]]
    if form[0] == SEQUENCE:
        kind = getattr(_Types, kind) if isinstance(kind, str) else kind
        return kind(items) if kind in (list, tuple, torch.Size) else kind(*items)
    original = None if find is None or form[4] is None else find(form[4])
    if not items:
        return original
    copy = object.__new__(kind)
    vars(copy).update(getattr(original, "__dict__", {}), **dict(zip(form[3], items, strict=True)))
    return copy


class _Types:
    """Dynamo cannot call a type that came to it as a constant, but it can look one up here."""


def with_type_names(form: Form) -> Form:
    """The same form in literals, for Dynamo to `build` from."""
    if form[0] != SEQUENCE:
        return form
    setattr(_Types, name := f"{form[1].__name__}_{id(form[1])}", form[1])
    return SEQUENCE, name, tuple(map(with_type_names, form[2]))


def parts(form: Form) -> Iterator[Form]:
    """The form, and all the forms within it."""
    yield form
    for each in form[2] if form[0] in (SEQUENCE, OBJECT) else ():
        yield from parts(each)
