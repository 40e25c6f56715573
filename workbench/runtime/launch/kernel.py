"""A CUDA kernel that runs on every rank of a group, on either backend."""

from __future__ import annotations

import copy
import importlib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, update_wrapper
from numbers import Integral, Real
from typing import Any, ClassVar

import torch
from torch.compiler import is_dynamo_compiling

from workbench.runtime.backend.call import Window
from workbench.runtime.backend.shortcut import Operand
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.groups.registered import find_registration
from workbench.runtime.jit import aliases, builtin
from workbench.runtime.jit.source import (
    C_TYPES,
    Define,
    Parameter,
    Source,
    checked_defines,
    plain_text,
    takes_our_entry_point,
)
from workbench.runtime.jit.variant import Variant
from workbench.runtime.launch.plan import Plan, settle
from workbench.runtime.tensors import FLOAT_MAX, per_rank, require_choice, require_integer


class Kernel(Operand):
    """A kernel that runs on every rank: CUDA text, PTX text or a `@triton.jit` function.

    `kernel(world, *arguments)` launches it. A pointer takes a list of tensors, one for each local
    rank, or None; a `const` pointer may take one tensor for all. A number may be one for all, or a
    list. `name` chooses among several kernels.

    `blocks`, `threads` and `cluster` shape each rank's grid; `shared_bytes` is dynamic shared
    memory. `defines` become constants and type names. All of these can also be given for a single
    launch.

    In a kernel that is written in our verbs (docs/kernels.md), `T` stands for the dtype of the
    tensors passed to `T*` parameters. `workspace` is the size in bytes of `comm.buffer()`: by
    default the first tensor's times the rank count, or the largest tensor's if that is more.

    Any other kernel (docs/own-code.md) may have template arguments in `name`, headers in the
    folders `include`, tuples as its shape, and structs by value. It is launched with `pdl` or as
    `cooperative` on request. Where ranks share a GPU, a grid that cannot be resident beside its
    peers' is refused, unless `waits` is False.
    """

    foreign: ClassVar[type[Any]]  # the subclass for other kernels, which enters itself here

    def __init__(
        self,
        source: Any,
        *,
        name: str | None = None,
        blocks: int | tuple[int, ...] = 1,
        threads: int | tuple[int, ...] = 128,
        cluster: int | tuple[int, ...] = 1,
        shared_bytes: int = 0,
        workspace: int | None = None,
        defines: Mapping[str, Any] | None = None,
        include: Sequence[str | os.PathLike[str]] = (),
        pdl: bool = False,
        cooperative: bool = False,
        waits: bool = True,
        file: str = "kernel.cu",
        first_line: int = 1,
    ) -> None:
        if not isinstance(source, str):
            raise InvalidArgument(
                "source must be CUDA text, PTX text or a Triton function, "
                f"not a {type(source).__name__}."
            )
        if include or pdl or cooperative:
            raise InvalidArgument("A kernel in our verbs takes no include=, pdl= or cooperative=.")
        self.parsed = Source(
            plain_text(source), name, re.sub(r'["\\\s:]', "_", file), first_line, {}
        )
        self._written = tuple(each.is_output for each in self.parsed.parameters)
        self._options: dict[str, Any] = {
            "blocks": blocks,
            "threads": threads,
            "cluster": cluster,
            "shared_bytes": shared_bytes,
            "workspace": workspace,
            "defines": checked_defines(defines),
        }

    def __new__(cls, source: Any = None, **options: Any) -> Kernel:
        return super().__new__(
            cls.foreign if cls is Kernel and _is_foreign(source, options) else cls
        )

    update_wrapper(__new__, __init__, assigned=())  # so that help() shows the options

    @staticmethod
    def builtin(name: str) -> Kernel:
        """One of our own kernels, by its file's name: `oneshot`, `twoshot`, ..."""
        require_choice("name", name, list(names := builtin.current_names()))
        return _builtin(names[name])

    @property
    def name(self) -> str:
        return self.parsed.name

    @property
    def source(self) -> str:
        return self.parsed.text

    @property
    def parameters(self) -> Sequence[Parameter]:
        return self.parsed.parameters

    @property
    def original(self) -> str | None:
        """The built-in kernel that this is, or is an edited copy of, by name and parameters."""
        return builtin.original_of(self.parsed)

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.parsed.digest, self.parsed.file, self.parsed.first_line

    def replace(self, old: str, new: str, *, file: str | None = None) -> Kernel:
        """A copy in which `old` has become `new`, in the source or in a `file` that it includes."""
        file = file or self.parsed.file
        require_choice("file", file, [*self.parsed.files, *aliases.old_paths_of(self.parsed.files)])
        file = file if file == self.parsed.file else aliases.PATHS.get(file, file)
        text = self.parsed.files[file]
        if text.count(old) != 1:
            raise InvalidArgument(
                f"{old!r} must occur once in {file}, not {text.count(old)} times."
            )
        result = copy.copy(self)
        vars(result).pop("_as_foreign", None)
        result.parsed = self.parsed.with_file(file, text.replace(old, new))
        result._written = tuple(each.is_output for each in result.parsed.parameters)
        return result

    def compile(self) -> None:
        """Raise a compile error now rather than at the first launch.

        T is taken to be float, and an edit of a built-in kernel gets its usual defines.
        """
        typed = any(each.type == "T" for each in self.parsed.parameters)
        guess = {"T": torch.float32} if typed and not self.parsed.declares("T") else {}
        defines = builtin.usual_defines(self.original) if self.original else guess
        fixed = tuple(sorted((defines | self._options["defines"]).items()))
        Variant(self.parsed, fixed, (), 1, 32, 1, 0).ptx(1, specialised=False)

    def __call__(self, group: Group, /, *arguments: Any, **options: Any) -> None:
        if is_dynamo_compiling():
            from workbench.runtime.launch import custom_op

            return custom_op.trace_kernel(self, self._written, group, arguments, options)
        require_group(group)
        if _is_shaped(options) and _is_foreign(self.source, options):
            return self._as_foreign(group, *arguments, **options)
        if unknown := options.keys() - self._options.keys():
            raise InvalidArgument(
                f"{self.name} has no option {min(unknown)!r}; it has {', '.join(self._options)}."
            )
        chosen = self._options | options
        defines = self._options["defines"] | checked_defines(options.get("defines"))
        values = self._checked(group, arguments, defines)
        sizes = [
            max(tensor.nbytes for tensor in value)
            for value, parameter in zip(values, self.parsed.parameters, strict=True)
            if parameter.is_pointer and value is not None
        ]
        workspace = chosen["workspace"]
        if workspace is None:
            wanted = max([4096, *sizes, *(size * group.size for size in sizes[:1])])
            workspace = 0 if self.parsed.context == "alone" else wanted
        shape = (
            require_integer("blocks", chosen["blocks"], 1, 2**31 - 1),
            require_integer("threads", chosen["threads"], 1, 1024),
            require_integer("cluster", chosen["cluster"], 1, 8),
            require_integer("shared_bytes", chosen["shared_bytes"], 0, 227 << 10),
            require_integer("workspace", workspace, 0),
        )

        pairs = zip(self.parsed.parameters, values, strict=True)
        constants = {parameter.name: own[0] for parameter, own in pairs if parameter.is_constant}

        def plan() -> Plan:
            blocks, threads, cluster, shared_bytes, nbytes = shape
            variant = self.variant(group, threads, cluster, defines, constants, shared_bytes)
            return self.plan(group, variant, blocks, workspace_bytes=2 * nbytes)

        key = self.parsed, shape, *defines.items(), *constants.values()
        group.planned(key, plan).launch(*values, registered=self._window(group, values))

    def export(
        self, group: Group, /, *arguments: Any, to: str | os.PathLike[str], **options: Any
    ) -> Any:
        """Write this launch as a C++ header that needs nothing but CUDA (docs/engines.md).

        It takes what a call takes, the folder `to`, and perhaps a `name` and `ranks_per_gpu`.
        """
        exporting = importlib.import_module("workbench.exporting.api")  # which is a layer above
        return exporting.export_kernel(self, group, arguments, to, **options)

    def variant(
        self,
        group: Group,
        threads: int,
        cluster: int = 1,
        defines: Mapping[str, Define] | None = None,
        constants: Mapping[str, int] | None = None,
        shared_bytes: int = 0,
        list_words: int = 0,
    ) -> Variant:
        """One build of it, for `plan`."""
        built_with = defines or {}, constants or {}, shared_bytes, list_words
        return Variant.of(self.parsed, group.size, threads, cluster, *built_with)

    def plan(
        self,
        group: Group,
        variant: Variant,
        blocks: int,
        *,
        workspace_bytes: int = 0,
        workspace_name: str = "",
        operation: str = "",
        details: str = "",
    ) -> Plan:
        """Settle a launch. Ranks that disagree on `operation`, `details` or grid get an error."""
        return settle(group, variant, blocks, workspace_bytes, workspace_name, operation, details)

    @cached_property
    def _as_foreign(self) -> Kernel:
        own = self.parsed
        place = {"name": own.name, "file": own.file, "first_line": own.first_line}
        return self.foreign(own.text, **place, **self._options)  # type: ignore[no-any-return]

    def _checked(
        self, group: Group, arguments: Sequence[Any], defines: dict[str, Define]
    ) -> list[Any]:
        parameters = self.parsed.parameters
        if any(parameter.is_list for parameter in parameters):
            raise InvalidArgument(f"{self.name} takes a wb::List, which only an operation passes.")
        if len(arguments) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            raise InvalidArgument(
                f"{self.name} takes {len(parameters)} arguments after the world ({names}), "
                f"not {len(arguments)}."
            )
        return [
            self._tensors(group, parameter, value, defines)
            if parameter.is_pointer
            else _numbers(group, parameter, value)
            for parameter, value in zip(parameters, arguments, strict=True)
        ]

    def _window(self, group: Group, values: Sequence[Any]) -> Window | None:
        """The allocation that the wb::Symmetric arguments are in."""
        found = None
        for parameter, tensors in zip(self.parsed.parameters, values, strict=True):
            if parameter.is_symmetric:
                earlier, found = found, tensors and find_registration(group.world, tensors)
                if not found or (earlier and earlier.number != found.number):
                    raise InvalidArgument(
                        f"{parameter.name} is a wb::Symmetric, so it takes the same part of each "
                        "rank's tensor from world.empty(), in multiples of 16 bytes. All such "
                        "arguments of a launch must be parts of one."
                    )
        return found.window if found else None

    def _tensors(
        self, group: Group, parameter: Parameter, value: Any, defines: dict[str, Define]
    ) -> list[torch.Tensor] | None:
        if value is None:
            return None
        tensors = per_rank(group, parameter.name, value, shared=not parameter.is_output)
        if parameter.type == "T" and "T" not in defines and not self.parsed.declares("T"):
            defines |= checked_defines({"T": tensors[0].dtype})
        named = (dtype for dtype, names in C_TYPES.items() if parameter.type in names)
        expected = defines.get(parameter.type, next(named, None))
        for index, tensor in enumerate(tensors):
            if expected not in (None, torch.uint8, tensor.dtype):  # bytes may be anything's
                raise InvalidArgument(
                    f"{parameter.name}[{index}] has dtype {tensor.dtype}, but {self.name} takes "
                    f"{parameter.declared}, which is {expected}."
                )
        return tensors

    def __repr__(self) -> str:
        parameters = ", ".join(f"{each.declared} {each.name}" for each in self.parsed.parameters)
        return f"<Kernel {self.name}({parameters})>"


def _is_shaped(options: Mapping[str, Any]) -> bool:
    """Whether they ask for a launch that our entry point does not make."""
    sizes = (options.get(name) for name in ("blocks", "threads", "cluster"))
    asks = any(options.get(name) for name in ("include", "pdl", "cooperative"))
    return asks or any(isinstance(each, tuple) for each in sizes)


def _is_foreign(source: object, options: Mapping[str, Any]) -> bool:
    if not isinstance(source, str):
        return type(source).__module__.startswith("triton.")
    if str(options.get("file")) in builtin.files().values():
        return False
    return not takes_our_entry_point(plain_text(source), options.get("name"), _is_shaped(options))


def require_edit_of(kernel: object, names: Sequence[str]) -> str:
    """Which of the built-in kernels `names` this one can stand in for."""
    if isinstance(kernel, Kernel) and kernel.original in names:
        return str(kernel.original)
    originals = " or ".join(f"Kernel.builtin({name!r})" for name in names)
    raise InvalidArgument(f"kernel must have the name and parameters of {originals}: {kernel!r}.")


def edited(kernel: Kernel | None, names: Sequence[str]) -> str | None:
    """The same for an operation's `kernel=`, which need not be given."""
    return None if kernel is None else require_edit_of(kernel, names)


def builtin_or_edit(name: str, kernel: Kernel | None) -> Kernel:
    """The built-in kernel `name`, or `kernel` if one is given, which must be an edit of it."""
    if kernel is None:
        return Kernel.builtin(name)
    require_edit_of(kernel, [name])
    return kernel


def _numbers(group: Group, parameter: Parameter, value: Any) -> list[Any]:
    values = value if isinstance(value, list) else [value] * len(group.devices)
    if len(values) != len(group.devices):
        raise InvalidArgument(
            f"{parameter.name} has {len(values)} values for {len(group.devices)} local ranks."
        )
    if parameter.is_constant and values.count(values[0]) < len(values):
        raise InvalidArgument(f"{parameter.name} is a constant, so all ranks have one value.")
    convert: Callable[[Any], Any] = float if parameter.is_float else int
    bits = 64 if re.search("long|64|size_t|ptrdiff_t", parameter.type) else 32
    unsigned = re.search(r"unsigned|uint|size_t|u\d\d", parameter.type)
    fitting = range(min(2**bits, 2**63)) if unsigned else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
    for each in values:
        if not isinstance(each, Real if parameter.is_float else Integral) or not (
            parameter.is_float or int(each) in fitting  # type: ignore[call-overload]
        ):
            shown = repr(each) if isinstance(each, Real) else f"a {type(each).__name__}"
            raise InvalidArgument(f"`{parameter.declared} {parameter.name}` cannot take {shown}.")
        if parameter.type == "float" and FLOAT_MAX < abs(convert(each)) < math.inf:
            raise InvalidArgument(f"`float {parameter.name}` cannot take {each!r}.")
    return [convert(each) for each in values]


@cache
def _builtin(name: str) -> Kernel:
    return Kernel(builtin.source(name).text, file=builtin.files()[name])
