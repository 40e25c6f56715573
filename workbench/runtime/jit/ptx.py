"""Compiles kernels and host threads to the PTX that the emulator runs."""

from pathlib import Path

from workbench.runtime.errors import CompileError
from workbench.runtime.jit import nvrtc
from workbench.runtime.jit.source import Translation, with_includes, without_needless_includes
from workbench.runtime.jit.variant import GENERIC_ARGUMENTS, MAX_RANKS, Variant

_TARGET = "compute_90"
_GENERIC = {
    "WB_GENERIC": 1,
    "WB_RANKS": MAX_RANKS,
    "WB_WORLD": MAX_RANKS,
    "WB_ARGUMENTS": GENERIC_ARGUMENTS,
}


def of_kernel(
    variant: Variant, world_size: int, *, specialised: bool, timeline: bool = False
) -> Path:
    """PTX with assertions, for launches of one rank. Its entry is `wb_<name>`.

    A `specialised` build is what a GPU gets. The other serves all rank counts and constants.
    """
    macros = variant.macros(world_size, 1, timeline) | {"WB_ASSERTIONS": 1}
    constants = dict(variant.constants) if specialised else {}
    source = variant.source
    translation = source.translate(
        macros if specialised else macros | _GENERIC, variant.declared, constants
    )
    return nvrtc.build(source.name, translation, _TARGET, source.compile_error)


def of_host_thread(file: str, text: str) -> Path:
    """A program of host/thread.h as a kernel of one thread, whose entry is `wb_host_thread`."""
    macros = f"#define WB_ASSERTIONS 1\n#define WB_WORLD {MAX_RANKS}\n"
    main = f'{macros}#line 1 "{file}"\n{without_needless_includes(text)}'
    return nvrtc.build(
        Path(file).stem,
        Translation("wb_host_thread", main, with_includes(main, {})),
        _TARGET,
        lambda log: CompileError(f"{file} does not compile:\n{log[:3000]}"),
    )
