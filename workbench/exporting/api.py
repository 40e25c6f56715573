"""`wb.export` and `Kernel.export`."""

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch

from workbench.experiments.record import FLOAT, RANKS
from workbench.exporting import recipes
from workbench.exporting.device_code import device_code
from workbench.exporting.example import c_type, run_example
from workbench.exporting.launches import Planner
from workbench.formats.results import as_path
from workbench.models import ModelShape
from workbench.runtime.backend.interface import MAX_RANK_STREAMS
from workbench.runtime.cpu.backend import CpuBackend
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.files import KERNELS, digest, write_text
from workbench.runtime.groups.group import require_group
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.launch.plan import recording
from workbench.runtime.tensors import dtype_name, require_choice, require_integer
from workbench.runtime.world import World, resolve_backend

_MOST_ROWS = 1 << 14
_MARK = "// Exported by collective-workbench, format 1, checksum "
# The header and the example have variables and functions of these names.
_RESERVED = re.compile(
    r"self|stream|status|word|address|size|ranks?|streams|calls|argc|argv|gpus|wrong|checksum|"
    r"launch|error|set_up|tear_down|detail|table\d+|[A-Z_]+\d*"
)


class Exported(NamedTuple):
    header: Path
    example: Path
    planned_for: str


def export(
    operation: str,
    to: str | os.PathLike[str],
    *,
    ranks: int | None = None,
    dtype: str | torch.dtype = "bfloat16",
    ranks_per_gpu: int | None = None,
    world: World | None = None,
    backend: str = "auto",
    name: str | None = None,
    kernel: Kernel | None = None,
    model: Any = None,
    **sizes: Any,
) -> Exported:
    """Write a built-in operation to the folder `to`, as a C++ header and `example.cu`.

    The header has the launches that the package would make at every size, on `world` or on this
    machine's GPUs, with their tuned settings. Without enough GPUs they are planned for an H100.
    `kernel` is an edit of the operation's. docs/engines.md lists each operation's `sizes`.
    """
    require_choice("operation", operation, list(recipes.BUILT_IN))
    make, dtype = recipes.BUILT_IN[operation], getattr(torch, FLOAT.parse(dtype))
    sizes = _checked_sizes(operation, dtype, model, sizes)
    folder, name = _destination(to, name or operation)
    if world is None:
        count = RANKS.parse(ranks)
        ranks_per_gpu = _ranks_per_gpu(ranks_per_gpu, count)
        has_gpus = (
            resolve_backend(backend) == "cuda"
            and count <= ranks_per_gpu * torch.cuda.device_count()
        )
        if backend == "cuda" and not has_gpus:
            raise InvalidArgument(
                f"There are too few GPUs for {count} ranks, {ranks_per_gpu} on each."
            )
        world = World(
            devices=[rank // ranks_per_gpu if has_gpus else "cpu" for rank in range(count)]
        )
        opened: Any = world
    elif _require_local(world).backend.name == "cpu" or ranks not in (None, world.size):
        raise InvalidArgument("world= is for a world on GPUs, and takes the place of ranks=.")
    else:
        opened = nullcontext()
    with opened:
        sharing = _sharing(world, ranks_per_gpu)
        planned_for = f"{world.device_name}, with any tuned settings for it"
        if isinstance(world.backend, CpuBackend):
            world.backend.ranks_on_an_h100 = sharing
            planned_for = "an H100 SXM by the default rules, without a GPU at hand"
        recipe = make(world, dtype, kernel, **sizes)
        recipe.summary = f"{operation} in {dtype_name(dtype)}. {recipe.summary}"
        return _write(world, recipe, folder, name, sharing, planned_for)


def export_kernel(
    kernel: Kernel,
    group: Any,
    arguments: Sequence[Any],
    to: str | os.PathLike[str],
    *,
    name: str | None = None,
    ranks_per_gpu: int | None = None,
    **options: Any,
) -> Exported:
    world = _require_local(group)
    if isinstance(kernel, Kernel.foreign) or any(
        isinstance(each, tuple) for each in options.values()
    ):
        raise Unimplemented(
            f"{kernel.name} is not launched through our verbs, so it needs no export."
        )
    if kernel.original:
        raise InvalidArgument("Export an edit of a built-in kernel with wb.export(..., kernel=).")
    if "device/port.cuh" in kernel.parsed.headers:
        raise Unimplemented("export cannot serve the one-sided verbs, which need our host threads.")
    sharing = _sharing(world, ranks_per_gpu)
    if sharing > 1 and kernel.parsed.has_variables:
        raise Unimplemented("export cannot serve __device__ variables where ranks share a GPU.")
    folder, name = _destination(to, name or kernel.name)
    with recording(world, launch=False):
        kernel(world, *arguments, **options)  # for its checks
    recipe = recipes.of_kernel(world, kernel, arguments, options)
    return _write(world, recipe, folder, name, sharing, "the grid that was given")


def _require_local(world: Any) -> World:
    if not isinstance(require_group(world), World) or world.processes.size > 1:
        raise Unimplemented("export needs a World whose ranks are all in this process.")
    if world.multicasts:
        raise Unimplemented("export cannot serve multicast.")
    return world  # type: ignore[no-any-return]


def _ranks_per_gpu(given: int | None, ranks: int) -> int:
    return require_integer(
        "ranks_per_gpu", 1 if given is None else given, 1, min(ranks, MAX_RANK_STREAMS)
    )


def _sharing(world: World, given: int | None) -> int:
    if given is None and world.backend.name == "cuda":
        given = max(map(world.devices.count, world.devices))
    return _ranks_per_gpu(given, world.size)


def _checked_sizes(
    operation: str, dtype: Any, model: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    parameters = inspect.signature(recipes.BUILT_IN[operation]).parameters
    known = {name: each for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY}
    if unknown := given.keys() - known.keys():
        raise Unimplemented(
            f"export cannot serve {min(unknown)}. For {operation} it takes {', '.join(known)}."
        )
    sizes = dict(given)
    if model is not None:
        shape = ModelShape.of(model)
        of_model = {"hidden": shape.hidden, "dim": shape.head_dim}
        if "experts" in known:
            of_model = {
                "hidden": shape.require_experts().expert_hidden,
                "experts": shape.experts,
                "top_k": shape.top_k,
            }
        sizes = {name: size for name, size in of_model.items() if name in known and size} | sizes
    for name, each in known.items():
        if name not in sizes and each.default is each.empty:
            raise InvalidArgument(f"To export {operation}, give {name}, or a model that has it.")
        if name in sizes and each.annotation is int:
            sizes[name] = require_integer(
                name, sizes[name], 1, _MOST_ROWS if "max" in name else 1 << 17
            )
    if sizes.get("hidden", 0) * dtype.itemsize % 16:
        raise Unimplemented(
            f"export cannot serve hidden={sizes['hidden']}: a row must be a multiple of 16 bytes."
        )
    return sizes


def _destination(to: object, name: object) -> tuple[Path, str]:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII):
        raise InvalidArgument(f"name must be a C++ identifier, not {name!r}.")
    folder = as_path(to)
    for path in (folder / f"{name}.cuh", folder / "example.cu"):
        if os.path.lexists(path) and not _is_ours(path):
            raise InvalidArgument(
                f"{path} is there already, and export did not write it, or it was edited since. "
                "Move it, or choose another folder."
            )
    return folder, name


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > 64 << 20:
        return False
    first, _, rest = path.read_text("utf-8", errors="replace").partition("\n")
    return first == _MARK + digest(rest)


def _write(
    world: World, recipe: recipes.Recipe, folder: Path, name: str, sharing: int, planned_for: str
) -> Exported:
    given = [*recipe.arguments, *recipe.numbers, *recipe.views]
    names = {each: f"{each}_" if _RESERVED.fullmatch(each) else each for each in given}
    plans = Planner(world, recipe, names)
    regions, workspace_bytes = plans.layout()
    has_clusters = any(grid.cluster > 1 for grid in plans.widest)
    values = {
        "name": name,
        "names": names,
        "recipe": recipe,
        "plans": plans,
        "regions": regions,
        "workspace_bytes": workspace_bytes,
        "ranks": world.size,
        "ranks_per_gpu": sharing,
        "planned_for": planned_for,
        "ran_on": world.device_name,
        "architecture": 90 if has_clusters else 80,
        "code": device_code(plans.builds),
        "example": run_example(world, recipe),
        "c_type": c_type,
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(KERNELS / "export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    files = {folder / f"{name}.cuh": "header.cuh.j2", folder / "example.cu": "example.cu.j2"}
    texts = {path: templates.get_template(each).render(values) for path, each in files.items()}
    try:
        for path, text in texts.items():
            write_text(path, f"{_MARK}{digest(text)}\n{text}")
    except OSError as error:
        raise InvalidArgument(f"Cannot write to {folder}: {error.strerror}.") from error
    header, example = files
    return Exported(header, example, planned_for)
