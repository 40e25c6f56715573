"""What one function does with its registers: which can share a slot, and where loads are used."""

import heapq
from collections import defaultdict
from itertools import accumulate

from workbench.runtime.cpu.ptx.table import CONSTANT, RESERVED_SLOTS, SINK, Instruction

_LOADS = ("ld.", "ldu.", "ldmatrix", "atom", "multimem.ld", "special.clock", "special.globalt")
_PRIVATE = (".param", ".local")


def _loops(code: list[Instruction]) -> list[tuple[int, int]]:
    """Stretches from a label to the last branch back to it. Those that overlap are one."""
    merged: list[tuple[int, int]] = []
    back = ((target, pc) for pc, each in enumerate(code) for target in each.targets if target <= pc)
    for first, last in sorted(back):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged


def _is_load(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    return opcode.startswith(_LOADS) and not any(space in opcode for space in _PRIVATE)


def _may_be_read_back(opcode: str) -> bool:
    is_shared_word = opcode.startswith("st.") and ".shared" in opcode and ".v" not in opcode
    return is_shared_word or opcode.startswith(("st.param", "st.local"))


def mark_polls(code: list[Instruction], is_kernel: bool) -> None:
    """Mark the loads whose values may steer a loop. Any function may be called from one."""
    polling: set[tuple[object, ...]] = set()
    for first, last in _loops(code) if is_kernel else [(0, len(code) - 1)]:
        writers = defaultdict(list)
        steering = []
        for each in code[first : last + 1]:
            for register in each.outputs:
                writers[register].append(each)
            if each.opcode.startswith(("bra", "exit", "ret", "trap")):
                steering.append(each.guard)
            elif _may_be_read_back(each.opcode):
                steering += each.inputs[2:]  # it may come back as a condition
        while steering:
            for each in writers.pop(steering.pop(), ()):
                steering += (*each.inputs, each.guard)
                if _is_load(each):
                    each.polls = True
                    polling |= _marks(each)
    # A loop's first turn may stand before it, as written or as the compiler peeled it off.
    for each in code:
        each.polls |= _is_load(each) and not polling.isdisjoint(_marks(each))


def _marks(load: Instruction) -> set[tuple[object, ...]]:
    """Its line, and its address."""
    return {(load.opcode, each) for each in (load.place, tuple(load.inputs)) if each}


def mark_first_uses(code: list[Instruction], first_pc: int) -> None:
    """Note for each load the next instruction that needs its value, and so has to wait for it."""
    waiting: dict[int, list[Instruction]] = {}
    for pc, each in enumerate(code, first_pc):
        loads = [load for register in each.inputs for load in waiting.get(register, ())]
        if not each.opcode.startswith("mov."):  # which costs a GPU no instruction
            for load in loads:
                load.first_use = load.first_use or pc
            loads = [each] if _is_load(each) else []
        for register in each.outputs:
            # Another branch may write the same register.
            held = [load for load in (*waiting.get(register, ()), *loads) if not load.first_use]
            waiting[register] = held


def drop_unused_results(code: list[Instruction]) -> None:
    """Send to the sink the results of atomics that nothing reads."""
    used = {register for each in code for register in each.inputs}
    for each in code:
        if each.opcode.startswith("atom."):
            each.outputs = [register if register in used else SINK for register in each.outputs]


def assign_slots(code: list[Instruction], first_slot: int) -> int:
    """Replace registers by slots, which those whose lives are apart share. Returns how many."""
    targets = {target for each in code for target in each.targets}
    blocks = list(accumulate(pc in targets for pc in range(len(code))))
    lives: dict[int, list[int]] = {}  # first, last, and whether a loop may carry it round
    for pc, each in enumerate(code):
        for register in (*each.inputs, each.guard):
            lives.setdefault(register, [pc, pc, True])[1] = pc
        for register in each.outputs:
            lives.setdefault(register, [pc, pc, bool(each.guard)])[1] = pc
    loop_at = {pc: loop for loop in _loops(code) for pc in range(loop[0], loop[1] + 1)}
    spans = []
    for register, (first, last, carried) in lives.items():
        if RESERVED_SLOTS <= register < CONSTANT:
            if carried or blocks[first] != blocks[last]:
                first, last = loop_at.get(first, (first,))[0], loop_at.get(last, (0, last))[1]
            spans.append((first, last, register))
    slots: dict[int, int] = {}
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for first, last, register in sorted(spans):
        while busy and busy[0][0] < first:
            free.append(heapq.heappop(busy)[1])
        slots[register] = free.pop() if free else first_slot + len(busy)
        heapq.heappush(busy, (last, slots[register]))
    for each in code:
        each.outputs = [slots.get(register, register) for register in each.outputs]
        each.inputs = [slots.get(register, register) for register in each.inputs]
        each.guard = slots.get(each.guard, 0)
    return len(busy) + len(free)
