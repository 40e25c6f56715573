"""Adapts CUDA text to a host compiler, and refuses what the emulator lacks."""

import re

from workbench.runtime.errors import CompileError
from workbench.runtime.source import only_code

# docs/kernels.md lists these.
_MISSING = {
    r"\b(asm|__asm__|__asm)\b": "inline PTX; use the verbs",
    r"\bcooperative_groups\b": "cooperative groups; use wb::cluster_sync() and the verbs",
    r"\b(wmma|nvcuda|cuda)::": "wmma and libcu++",
    r"^[ \t]*#\s*include\s*<[^>]*>": "system headers",
    r"<<<": "launches from a kernel",
    r"\b(tex[123]D|surf[123]D)\w*": "textures and surfaces",
    r"\b__(activemask|match_\w+_sync|reduce_\w+_sync)\b": "this warp operation; use shuffles",
    r"\b(__pipeline_\w+|memcpy_async)\b": "asynchronous copies",
    r"\b__nv_fp[468]\w*": "8-bit and smaller float types; use wb::Fp8 of device/quantize.cuh",
    r"\b__managed__\b": "managed memory",
    r"\b(malloc|free)\s*\(|\bnew\s+\w": "allocation in a kernel",
}
_SHARED = re.compile(
    r"((?:\b(?:static|extern|volatile|__align__\(\w+\)|alignas\(\w+\))\s*)*)__shared__\b([^;]*);"
)


def _declared_names(declaration: str) -> list[str]:
    flat, depth = "", 0
    for letter in declaration:
        depth -= letter in ")]"
        flat += letter if depth == 0 and letter not in "()[]" else " "
        depth += letter in "(["
    while (shorter := re.sub(r"<[^<>]*>", " ", flat)) != flat:
        flat = shorter
    return [name for part in flat.split(",") for name in re.findall(r"\w+", part)[-1:]]


def _per_block(qualifiers: str, declaration: str, unique: int) -> str:
    """Declare the same names as references into the running block's own copy."""
    kept = re.sub(r"\b(static|extern)\b", "", qualifiers)
    holder, key = f"wb_shared_{unique}", f"&wb_key_{unique}"
    if "extern" in qualifiers:
        declaration, key = re.sub(r"\[\s*\]", "[1 << 16]", declaration), "nullptr"
    references = "".join(
        f" auto& {name} = static_cast<{holder}*>(wb_shared({key}, sizeof({holder})))->{name};"
        for name in _declared_names(declaration)
    )
    return f"struct {holder} {{ {kept}{declaration}; }}; static char wb_key_{unique};{references}"


def adapt(text: str, file: str, first_line: int) -> str:
    """`text` for the emulator, line for line."""
    code = only_code(text)

    def refuse(position: int, what: str) -> CompileError:
        line = code.count("\n", 0, position)
        quoted = text.splitlines()[line].strip()
        return CompileError(f"{file}:{first_line + line}: the emulator lacks {what}.\n    {quoted}")

    for pattern, what in _MISSING.items():
        if found := re.search(pattern, code, re.MULTILINE):
            raise refuse(found.start(), what)
    for found in reversed(list(_SHARED.finditer(code))):
        if code.count("{", 0, found.start()) == code.count("}", 0, found.start()):
            raise refuse(found.start(), "__shared__ outside a function; declare it in the kernel")
        new = _per_block(found[1], found[2], found.start())
        text = text[: found.start()] + new + text[found.end() :]
    return text
