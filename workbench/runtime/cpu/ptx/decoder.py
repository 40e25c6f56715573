"""Decodes one kernel of a module, with the functions that it can reach."""

import re
from collections.abc import Hashable

from workbench.runtime.cpu.ptx import dataflow
from workbench.runtime.cpu.ptx.functions import FunctionDecoder, laid_out
from workbench.runtime.cpu.ptx.syntax import Module, Unsupported, Variable, literal
from workbench.runtime.cpu.ptx.table import (
    CONSTANT,
    FIRST_SHARED_BYTE,
    RESERVED_SLOTS,
    SHARED,
    VARIABLES,
    Instruction,
    Place,
    Table,
)

_GAP = 16  # bytes between shared variables, in which an overrun shows


class Decoder:
    def __init__(self, module: Module, kernel: str) -> None:
        self.module, self._kernel = module, kernel
        # A function's address counts from 1. The kernel comes last, so that its lanes wait for
        # those that are in a call.
        self._order = [name for name, each in module.functions.items() if not each.is_kernel]
        self._order.append(kernel)
        self._wanted = [kernel]
        self._decoded: dict[str, FunctionDecoder] = {}
        self._constants: dict[Hashable, int] = {}
        # All of them, so that the kernels of a module agree on their places.
        self._variables = laid_out([v for v in module.variables.values() if v.space != "shared"])
        self._offsets = {name: offset for name, offset, _ in self._variables}
        self._shared: dict[Variable, tuple[str, int, int]] = {}
        self._shared_end = FIRST_SHARED_BYTE
        self._pointers: list[int] = []
        self._current: FunctionDecoder | None = None

    @property
    def place(self) -> tuple[Place, ...]:
        """How far it has got."""
        return self._current.place if self._current else ()

    def constant(self, value: Hashable) -> int:
        """The operand for a number, or for a key whose number is known at the end."""
        return self._constants.setdefault(value, CONSTANT | len(self._constants))

    def symbol(self, name: str, own: Variable | None) -> tuple[int | None, int | None]:
        """The register that it counts from, and its offset: None for dynamic shared memory."""
        if name in self._order and own is None:
            self._wanted.append(name)
            return None, self._order.index(name) + 1
        variable = own or self.module.variables.get(name)
        if not isinstance(variable, Variable) or (own and own.space != "shared"):
            raise Unsupported(f"the name `{name}`")
        if variable.space != "shared":
            return VARIABLES, self._offsets[name]
        if not variable.nbytes:
            return SHARED, None
        if variable not in self._shared:
            self._shared[variable] = laid_out([variable], self._shared_end)[0]
            self._shared_end = sum(self._shared[variable][1:]) + _GAP
        return SHARED, self._shared[variable][1]

    def decode(self) -> Table:
        initial = [
            (offset, self._initial(self.module.variables[name], offset).hex())
            for name, offset, _ in self._variables
            if self.module.variables[name].initialiser
        ]
        while self._wanted:
            if (name := self._wanted.pop()) not in self._decoded:
                self._current = FunctionDecoder(self, self.module.functions[name])
                self._decoded[name] = self._current
                self._current.decode()
        code, slots = [Instruction("trap", [], [], ())], RESERVED_SLOTS  # 0 stands for nowhere
        functions = [len(self._order)]
        for name in self._order:
            if (function := self._decoded.get(name)) is None:
                functions += [0] * 6
                continue
            own = self._linked(function, len(code), slots)
            functions += len(code), function.frame_bytes, slots, own
            functions += _extents(function.results) + _extents(function.parameters)
            code += function.code
            slots += own
        return self._table(code, slots, functions, initial)

    def _linked(self, function: FunctionDecoder, first_pc: int, first_slot: int) -> int:
        dataflow.mark_polls(function.code, function.function.is_kernel)
        dataflow.mark_first_uses(function.code, first_pc)
        dataflow.drop_unused_results(function.code)
        slots = dataflow.assign_slots(function.code, first_slot)
        for each in function.code:
            each.inputs += [self.constant(first_pc + target) for target in each.targets]
        return slots

    def _initial(self, variable: Variable, offset: int) -> bytes:
        data, size = bytearray(), variable.element_bytes
        for text in re.sub(r"[\s{}]", "", variable.initialiser).split(","):
            if (bits := literal(text, variable.type)) is None:
                found = re.fullmatch(r"(?:generic\()?([\w$%]+)\)?(?:\+(\d+))?", text)
                base, bits = self.symbol(found[1], None) if found and size == 8 else (SHARED, 0)
                if not found or base == SHARED or bits is None:
                    raise Unsupported(f"`{text}` as the first value of `{variable.name}`")
                bits += int(found[2] or 0)
                if base == VARIABLES:
                    self._pointers.append(offset + len(data))
            data += (bits % (1 << 8 * size)).to_bytes(size, "little")
        return bytes(data[: variable.nbytes])

    def _table(
        self,
        code: list[Instruction],
        slots: int,
        functions: list[int],
        initial: list[tuple[int, str]],
    ) -> Table:
        dynamic = self._shared_end + -self._shared_end % 1024

        def resolved(value: Hashable) -> int:
            match value:
                case "dynamic", int(added):
                    return (dynamic + added) % 2**64
                case "frame", str(name):
                    return self._decoded[name].frame_bytes
            assert isinstance(value, int)
            return value

        opcodes: dict[str, int] = {}
        places: dict[tuple[Place, ...], int] = {}
        opcode_at = [opcodes.setdefault(each.opcode, len(opcodes)) for each in code]
        place_at = [places.setdefault(each.place, len(places)) for each in code]
        operands = [operand for each in code for operand in (*each.outputs, *each.inputs)]
        shared = list(self._shared.values())
        words = [slots, dynamic, *_extents(shared), *functions]
        words += len(self._constants), *map(resolved, self._constants)
        words += len(operands), *operands, len(code)
        for each, opcode in zip(code, opcode_at, strict=True):
            guard = 2 * each.guard + each.negated
            words += opcode, len(each.outputs), len(each.inputs)
            words += guard, int(each.polls), each.first_use
        return Table(
            words,
            list(opcodes),
            {str(number): name for number, name in self.module.files.items()},
            [[list(place) for place in chain] for chain in places],
            place_at,
            opcode_at,
            self._decoded[self._kernel].parameters,
            [*shared, ("dynamic shared memory", dynamic, 1 << 18)],
            self._variables,
            initial,
            self._pointers,
            max((offset + nbytes for _, offset, nbytes in self._variables), default=0),
            self.module.functions[self._kernel].directives,
        )


def _extents(variables: list[tuple[str, int, int]]) -> list[int]:
    return [len(variables), *(number for _, *extent in variables for number in extent)]
