"""Runs the example's call in the package, so that example.cu knows what it should get."""

import zlib
from typing import Any

import torch
from torch import Tensor

from workbench.exporting.recipes import Argument, Recipe
from workbench.runtime.errors import Unimplemented
from workbench.runtime.jit.source import C_TYPES
from workbench.runtime.world import World

CHECKED_SIZE, _SAMPLES, _MOST_LISTED = 3, 6, 1 << 14


def c_type(tensor: Tensor) -> str:
    """Numbers of a byte that CUDA's own headers have no arithmetic for go as bytes."""
    is_plain = tensor.dtype in C_TYPES and tensor.dtype not in (torch.float8_e4m3fn, torch.bool)
    return C_TYPES[tensor.dtype][0] if is_plain else "uint8_t"


def _flat(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat.view(torch.uint8) if c_type(tensor) == "uint8_t" else flat


def _fill(flat: Tensor, seed: int) -> None:
    """As `drawn` in kernels/export/example.cu.j2 does."""
    mixed = (torch.arange(len(flat), device=flat.device) + seed * 7919) * 2654435761 % 2**32
    flat.copy_((1 + (mixed >> 13) % 15) / 8)


def run_example(world: World, recipe: Recipe) -> dict[str, Any]:
    """What the example's template needs. Floats follow a formula, and other inputs are listed."""
    size = min(CHECKED_SIZE, recipe.most)
    named: dict[str, Any] = recipe.at(size)
    own_views = {name: each for name, each in recipe.views.items() if each.written}
    kept = [(own, own.clone()) for each in own_views.values() for own in each.tensors]
    used = {
        name: each._replace(tensors=named[name])
        for name, each in recipe.arguments.items()
        if name not in recipe.example_views
    } | own_views
    buffers = [
        _prepare(name, each, number, size) for number, (name, each) in enumerate(used.items())
    ]
    try:
        recipe.run(named)
        world.synchronize()
        checksum = 0
        for buffer, each in zip(buffers, used.values(), strict=True):
            buffer["in_workspace"] = buffer["name"] in own_views
            for rank, flat in enumerate(map(_flat, each.tensors) if each.written else ()):
                checksum = zlib.crc32(flat.cpu().view(torch.uint8).numpy().tobytes(), checksum)
                places = torch.linspace(
                    0, len(flat) - 1, min(_SAMPLES, len(flat)), dtype=torch.float64
                ).long()
                samples = zip(places.tolist(), flat[places].double().tolist(), strict=True)
                buffer["samples"] += [
                    (rank, at, value) for at, value in samples if abs(value) < 1e300
                ]
    finally:
        with torch.no_grad():
            for own, before in kept:
                own.copy_(before)
    return {"size": size, "buffers": buffers, "checksum": checksum}


def _prepare(name: str, argument: Argument, number: int, size: int) -> dict[str, Any]:
    flats = list(map(_flat, argument.tensors))
    if len({len(flat) for flat in flats}) > 1:
        raise Unimplemented(f"export cannot serve `{name}`, whose size differs between ranks.")
    drawn, listed = flats[0].is_floating_point(), None
    for rank, flat in enumerate(flats):
        if drawn:
            _fill(flat, number * 64 + rank)
        elif argument.written:
            flat.zero_()
    if not drawn and any(flat.any() for flat in flats):
        if len(flats[0]) > _MOST_LISTED:
            raise Unimplemented(
                f"example.cu would list the {len(flats[0])} elements of `{name}`, and takes at "
                f"most {_MOST_LISTED}. Export with zeros in that tensor."
            )
        listed = [flat.tolist() for flat in flats]
    return {
        "name": name,
        "type": c_type(argument.tensors[0]),
        "count": f"{len(flats[0]) // size}ll * size" if argument.sized else len(flats[0]),
        "seed": number * 64 if drawn else None,
        "listed": listed,
        "written": argument.written,
        "tolerance": 0.02 if argument.tensors[0].is_floating_point() else 0,
        "samples": [],
    }
