"""Decodes the body of one PTX function. What an opcode means is kernels/emulator/'s to say."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Hashable
from typing import Any, Protocol

from workbench.runtime.cpu.ptx.syntax import (
    Function,
    Module,
    Unsupported,
    Variable,
    literal,
    variables_of,
)
from workbench.runtime.cpu.ptx.table import (
    CARRY,
    FRAME,
    PARAM_WINDOW,
    RESERVED_SLOTS,
    SINK,
    Instruction,
    Place,
)

_STATEMENT = re.compile(
    r"\s*(?:(?P<brace>[{}])"
    r"|\.loc\s+(?P<loc>\d+\s+\d+\s+\d+)(?:[^\n]*inlined_at\s+(?P<caller>\d+\s+\d+\s+\d+))?"
    r"|(?P<label>[\w$%]+)\s*:(?!:)"
    r"|(?:@(?P<negated>!?)\s*(?P<guard>[\w$%]+)\s+)?(?P<opcode>[\w.:]*)(?P<rest>[^;]*);)"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}(?:\s*\|\s*[\w$%]+)?|\([^)]*\)|[^,\s][^,]*")
_SUM = re.compile(r"([\w$%]+)((?:[-+]+\w+)*)")
_WITHOUT_OUTPUT = re.compile(
    r"bra|brx|call|nanosleep|setmaxnreg|cp\.|stackrestore|bar(?!.*\.red)|wgmma|pmevent"
)
_CARRY_IN = ("addc.", "subc.", "madc.")


def laid_out(variables: list[Variable], start: int = 0) -> list[tuple[str, int, int]]:
    """Each one's name, offset and bytes."""
    extents = []
    for each in variables:
        start += -start % each.alignment
        extents.append((each.name, start, each.nbytes))
        start += each.nbytes
    return extents


class Symbols(Protocol):
    """What the functions of one kernel share."""

    module: Module

    def constant(self, value: Hashable) -> int: ...

    def symbol(self, name: str, own: Variable | None) -> tuple[int | None, int | None]: ...


class FunctionDecoder:
    """Registers get numbers, and all else becomes a constant or a register plus a constant."""

    def __init__(self, symbols: Symbols, function: Function) -> None:
        self._symbols, self.function = symbols, function
        self.code: list[Instruction] = []
        self.place: tuple[Place, ...] = ()
        self.frame_bytes = 0
        self._registers = RESERVED_SLOTS
        # A register's number; a variable's base, offset and bytes; or a list of labels.
        self._names: ChainMap[str, Any] = ChainMap()
        self._known: dict[str, int] = {}  # operands, for as long as no name changes its meaning
        self._labels: ChainMap[str, int] = ChainMap()
        self._branches: list[tuple[Instruction, list[str], ChainMap[str, int]]] = []
        # Each `.loc` with those that it is inlined at; and those at the first branch to a label.
        self._chains: dict[str, tuple[str, ...]] = {}
        self._chain: tuple[str, ...] = ()
        self._chain_into: dict[str, tuple[str, ...]] = {}
        self._places: dict[str, Place] = {}
        self.results = self._declare_parameters(function.results)
        self.parameters = self._declare_parameters(function.parameters)

    def decode(self) -> None:
        body, position, label = self.function.body, 0, ""
        while found := _STATEMENT.match(body, position):
            position, opcode = found.end(), found["opcode"]
            if opcode == ".branchtargets":
                self._names[label] = "".join(found["rest"].split()).split(",")
            elif opcode and opcode[0] == ".":
                self._declare(opcode + found["rest"])
            elif opcode:
                self._instruction(opcode, found["rest"], found["guard"], bool(found["negated"]))
            elif found["loc"]:
                self._locate(found["loc"], found["caller"])
            elif label := found["label"]:
                self._labels[label] = len(self.code)
                # A block that was moved away does not repeat its callers, and the same function
                # may have been inlined elsewhere since.
                chain = self._chain_into.pop(label, ())
                self._chains |= {loc: chain[depth:] for depth, loc in enumerate(chain)}
            elif found["brace"] == "{":
                self._names, self._labels = self._names.new_child(), self._labels.new_child()
            elif found["brace"]:
                self._forget(self._names.maps[0])
                self._names, self._labels = self._names.parents, self._labels.parents
            elif found["rest"].strip():
                raise Unsupported(f"the statement `{found['rest'].strip()[:80]}`")
        if rest := body[position:].strip():
            raise Unsupported(f"the statement `{rest[:80]}`")
        self._emit("ret", [], [])
        for instruction, labels, scope in self._branches:
            if missing := [each for each in labels if each not in scope]:
                self.place = instruction.place
                raise Unsupported(f"the label `{missing[0]}`")
            instruction.targets = tuple(scope[each] for each in labels)
        self.frame_bytes += -self.frame_bytes % 16

    def _locate(self, loc: str, caller: str) -> None:
        file, line, _ = map(int, loc.split())
        self._places[loc] = file, line
        self._chain = self._chains[loc] = (loc, *self._chains.get(caller, ()))
        self.place = tuple(self._places[each] for each in self._chain)

    def _forget(self, names: Any) -> None:
        if any(name.endswith("<") for name in names):
            self._known.clear()
        for name in names:
            self._known.pop(name, None)

    def _declare_parameters(self, text: str) -> list[tuple[str, int, int]]:
        variables = [variables_of(part)[0] for part in text.split(",") if part.strip()]
        if not self.function.is_kernel:
            return [self._in_frame(each) for each in variables]
        extents = laid_out(variables)
        self._names |= {name: (None, PARAM_WINDOW + at, nbytes) for name, at, nbytes in extents}
        return extents

    def _in_frame(self, variable: Variable) -> tuple[str, int, int]:
        name, offset, nbytes = laid_out([variable], self.frame_bytes)[0]
        self._names[name] = FRAME, offset, nbytes
        self.frame_bytes = offset + nbytes
        return name, offset, nbytes

    def _declare(self, text: str) -> None:
        if text.startswith((".pragma", ".callprototype", ".calltargets")):
            return
        if found := re.fullmatch(r"\.reg\s*((?:\.\w+\s*)+)(.*)", text, re.DOTALL):
            if re.search(r"\.v\d|128", found[1]):
                raise Unsupported(f"registers of type `{found[1].strip()}`")
            # `%r<9>` declares a family, whose members get their numbers when they are first used.
            names = [re.sub(r"<\d+>", "<", name.strip()) for name in found[2].split(",")]
            self._names |= {name: {} if "<" in name else self._new_register() for name in names}
            self._forget(names)
            return
        for variable in variables_of(text):
            if variable.space in ("local", "param"):
                self._in_frame(variable)
            else:
                self._names[variable.name] = variable
            self._forget([variable.name])

    def _new_register(self) -> int:
        self._registers += 1
        return self._registers - 1

    def _emit(self, opcode: str, outputs: list[int], inputs: list[int]) -> Instruction:
        self.code.append(Instruction(opcode, outputs, inputs, self.place))
        return self.code[-1]

    def _computed(self, opcode: str, *inputs: int) -> int:
        return self._emit(opcode, [self._new_register()], list(inputs)).outputs[0]

    def _instruction(self, opcode: str, rest: str, guard: str | None, negated: bool) -> None:
        self._type = opcode.rpartition(".")[2]
        texts = [each.strip() for each in _OPERAND.findall(rest)]
        labels: list[str] = []
        outputs: list[int] = []
        if opcode.startswith(("bra", "brx")) and texts:
            labels = self._names.get(texts[-1], []) if opcode[2] == "x" else [texts[-1]]
            texts.pop()
        if opcode.startswith("call"):
            opcode, inputs = self._call(texts)
        else:
            if texts and texts[0][0] != "[" and not _WITHOUT_OUTPUT.match(opcode):
                outputs = self._flatten(texts.pop(0))
            inputs = [operand for text in texts for operand in self._flatten(text)]
        if ".cc." in opcode:
            outputs.append(CARRY)
        if opcode.startswith(_CARRY_IN):
            inputs.append(CARRY)
        if opcode.startswith("cp.async.c") and len(texts) > 3 and self._is_predicate(texts[3]):
            opcode += ".ignore_src"
        if any(each >> 31 for each in outputs):
            raise Unsupported(f"`{opcode}` that writes to a constant")
        predicate = self._value(guard) if guard else 0
        instruction = self._emit(opcode, outputs, inputs)
        instruction.guard, instruction.negated = predicate, negated
        if labels:
            self._branches.append((instruction, labels, self._labels))
            if labels[0] not in self._labels:
                self._chain_into.setdefault(labels[0], self._chain)

    def _is_predicate(self, text: str) -> bool:
        register = self._known.get(text)
        return any(
            register in each.outputs and each.opcode.startswith(("setp", "testp"))
            for each in self.code[-64:]
        ) or text.startswith(("%p", "!"))

    def _call(self, texts: list[str]) -> tuple[str, list[int]]:
        """See kernels/emulator/instructions/control.cpp."""
        constant = self._symbols.constant
        name = next(text for text in texts if text[0] != "(")
        passed: list[int] = []
        for each in re.findall(r"[\w$%]+", " ".join(text for text in texts if text[0] == "(")):
            variable = self._names.get(each)
            if not isinstance(variable, tuple) or variable[0] != FRAME:
                raise Unsupported(f"calls that pass `{each}` outside a .param variable")
            passed += map(constant, variable[1:])
        if name in self._symbols.module.functions or self._register(name):
            return "call", [self._value(name), constant(("frame", self.function.name)), *passed]
        return f"extern.{name}", [constant(0), constant(0), *passed]

    def _flatten(self, text: str) -> list[int]:
        if (known := self._known.get(text)) is not None:
            return [known]
        if text[0] == "[":
            return self._address("".join(text[1:-1].split()))
        parts = re.split(r"\s*[,|]\s*", re.sub(r"[{}]", "", text).strip())
        return [self._value(each) for each in parts]

    def _register(self, name: str) -> int:
        """Its number, or 0."""
        family = name.rstrip("0123456789") + "<"
        for scope in self._names.maps:
            if name in scope:
                return scope[name] if isinstance(scope[name], int) else 0
            if family in scope:
                members: dict[str, int] = scope[family]
                return members.get(name) or members.setdefault(name, self._new_register())
        return 0

    def _value(self, text: str) -> int:
        if (known := self._known.get(text)) is not None:
            return known
        if text == "_":
            return SINK
        if register := self._register(text):
            self._known[text] = register
            return register
        if text.startswith("!"):
            return self._computed("not.pred", self._value(text[1:].strip()))
        bits = 32 if text == "WARP_SZ" else literal(text.strip("() "), self._type)
        if bits is not None:
            if text.isdigit():
                self._known[text] = self._symbols.constant(bits)
            return self._symbols.constant(bits)
        if text.startswith("%"):
            return self._computed(f"special.{text[1:]}")
        return self._computed("add.u64", *self._address("".join(text.split())))

    def _address(self, text: str) -> list[int]:
        """A base and an offset."""
        constant = self._symbols.constant
        found = _SUM.fullmatch(text)
        terms = [
            (signs.count("-") % 2, literal(number, "u64"))
            for signs, number in re.findall(r"([-+]+)(\w+)", found[2] if found else "")
        ]
        if not found or any(number is None for _, number in terms):
            raise Unsupported(f"the operand `{text}`")
        name, added = found[1], sum(-(n or 0) if minus else n or 0 for minus, n in terms)
        if name in self._known or self._register(name) or name[0].isdigit():
            return [self._value(name), constant(added % 2**64)]
        variable = self._names.get(name)
        base, offset = (
            variable[:2] if isinstance(variable, tuple) else self._symbols.symbol(name, variable)
        )
        offset = ("dynamic", added) if offset is None else (offset + added) % 2**64
        return [constant(0) if base is None else base, constant(offset)]
