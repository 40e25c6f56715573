"""Identifies a built-in kernel by its compiled code, for stored results and tuned settings."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from workbench.runtime.files import digest
from workbench.runtime.jit import builtin, nvrtc
from workbench.runtime.jit.source import Source
from workbench.runtime.jit.variant import Variant

_NO_SITES: dict[str, Any] = {"__builtin_FILE()": '""', "__builtin_LINE()": 0}  # see wb::Site
_NOT_CODE = re.compile(r"//.*|\.(loc|file)\s.*|\.section\s+\.debug[^}]*\}")
_SYMBOL = re.compile(r"\b(_Z|wb_)[\w$]+")


@cache
def code_hash(source: Source) -> str:
    """Of its PTX for 8 ranks, without names or lines. Its constants stay open, so all paths count.

    `source` is a built-in kernel, or an edit of one.
    """
    defines = tuple(builtin.usual_defines(str(builtin.original_of(source))).items())
    variant = Variant(source, defines, (), 8, 32, 1, 0, list_words=12)
    macros = variant.macros(8, 1, False) | _NO_SITES
    if "layers/arrays.cuh" in source.files:  # inlined, all their dtypes take a minute to compile
        macros["WB_GENERIC"] = 1
    translation = source.translate(macros, variant.declared, {})
    path = nvrtc.build(source.name, translation, "compute_90", source.compile_error)
    numbers: dict[str, int] = {}
    code = _SYMBOL.sub(
        lambda found: str(numbers.setdefault(found[0], len(numbers))),
        _NOT_CODE.sub("", path.read_text("utf-8")),
    )
    return digest(code.split())


def code_hashes(sources: Iterable[Source]) -> dict[str, str]:
    """By name, for those that are built-in kernels or edits of them."""
    named = {builtin.original_of(each): each for each in sources}
    return {name: code_hash(named[name]) for name in sorted(filter(None, named))}


def changed_since(hashes: dict[str, str]) -> list[str]:
    """The kernels among them that compile to other code today, or are gone."""
    known = builtin.current_names()
    return [
        name
        for name, then in hashes.items()
        if name not in known or code_hash(builtin.source(known[name])) != then
    ]
