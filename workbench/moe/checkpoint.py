"""Reads one MoE layer from a model's folder, and of its experts only those that are asked for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from workbench.formats.results import as_path
from workbench.formats.shards import Shards
from workbench.models import ModelShape, fields
from workbench.moe.experts import warn_of_widening
from workbench.moe.product import SCALE_BLOCK
from workbench.moe.weights import FP8, Weights, blocks_of, widen
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.tensors import FLOATS, require_integer

_PLAIN, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@dataclass(frozen=True)
class _Names:
    """Where a model type keeps the parts of its block."""

    block: str = "mlp"
    matrices: tuple[str, str, str] = _PLAIN  # an expert's gate, up and down
    correction_bias: str | None = None
    shared: str = "shared_experts"
    shared_router: str | None = None


# There is no block to compare with, so only types that the tests hold to `transformers` are read.
_DEEPSEEK = _Names(correction_bias="gate.e_score_correction_bias")
TYPES = {
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "qwen2_moe": _Names(shared="shared_expert", shared_router="shared_expert_gate.weight"),
    "qwen3_moe": _Names(),
    "mixtral": _Names("block_sparse_moe", _NUMBERED),
    "minimax_m2": _Names("block_sparse_moe", _NUMBERED, "e_score_correction_bias"),
}


@dataclass(frozen=True)
class _Block:
    shards: Shards
    prefix: str

    def tensor(self, name: str | None, *shape: int) -> Any:
        """It is None without a name. FP8 is widened to float32."""
        if name is None:
            return None
        values = self.shards.read(self.prefix + name, *shape)
        if values.dtype in FLOATS:
            return values
        if values.dtype != FP8:
            raise Unimplemented(
                f"{self.prefix}{name} is {values.dtype}; we read floats and FP8 e4m3."
            )
        return widen(values, self.scales(name, *shape), torch.float32)

    def fp8(self, name: str, *shape: int) -> Tensor:
        if (values := self.shards.read(self.prefix + name, *shape)).dtype != FP8:
            raise Unimplemented(f"{self.prefix}{name} is {values.dtype}, among matrices in FP8.")
        return values

    def scales(self, name: str, *shape: int) -> Tensor:
        scales = self.shards.read(name := f"{self.prefix}{name}_scale_inv", *blocks_of(shape))
        if scales.dtype not in (*FLOATS, torch.float8_e8m0fnu):
            raise Unimplemented(f"{name} is {scales.dtype}; we read scales in floats.")
        return scales.float()


class _Stored:
    """Stands for a tensor with a row for each expert, and reads the rows that are sliced out."""

    device = torch.device("cpu")

    def __init__(
        self, read: Callable[[int], Tensor], shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self._read, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, rows: slice) -> Tensor:
        experts = range(self.shape[0])[rows]
        read = torch.empty(len(experts), *self.shape[1:], dtype=self.dtype, device=self.device)
        for row, expert in zip(read, experts, strict=True):
            row.copy_(self._read(expert))
        return read


def read_layer(path: object, layer: int, dtype: torch.dtype | None) -> tuple[ModelShape, Weights]:
    layer = require_integer("layer", layer, 0)
    if not (folder := as_path(path)).is_dir():
        raise InvalidArgument(f"{folder} is no folder. Download the model, and give its folder.")
    shape = ModelShape.from_config(folder).require_experts()
    config = cast(Mapping[str, Any], fields.load(folder / "config.json"))
    names = _names_of(config)
    is_fp8 = _is_fp8(config.get("quantization_config"))
    block = _Block(Shards(folder), f"model.layers.{layer}.{names.block}.")
    _require_the_usual_tensors(block, names, shape, layer)
    router = block.tensor("gate.weight", shape.experts, shape.hidden)
    dtype = dtype or (torch.bfloat16 if is_fp8 else _dtype_of(config, router))
    routed = [f"experts.{{}}.{each}.weight" for each in names.matrices]
    matrices = _matrices(block, routed, shape, shape.experts, shape.intermediate, dtype)
    if inner := shape.shared_intermediate:
        shared = [f"{names.shared}.{each}.weight" for each in _PLAIN]
        stored = _matrices(block, shared, shape, 1, inner, dtype)
        matrices |= {f"shared_{name}": each[:1][0] for name, each in stored.items()}
    return shape, Weights(
        router,
        correction_bias=block.tensor(names.correction_bias, shape.experts),
        shared_router=block.tensor(names.shared_router, 1, shape.hidden),
        **matrices,
    )


def _matrices(
    block: _Block, names: list[str], shape: ModelShape, count: int, inner: int, dtype: torch.dtype
) -> dict[str, Any]:
    """Of `count` experts, whose gate, up and down have `names` with a place for their number."""
    is_fp8 = f"{block.prefix}{names[0].format(0)}_scale_inv" in block.shards.files
    if is_fp8 and inner % SCALE_BLOCK:
        warn_of_widening(shape, dtype, f"their width of {inner} is not in whole blocks")
        is_fp8 = False

    def joined(read: Callable[..., Tensor], parts: list[str], size: Any, expert: int) -> Tensor:
        return torch.cat([read(each.format(expert), *size) for each in parts])

    found = {}
    for name, parts, size in (
        ("gate_up", names[:2], (inner, shape.hidden)),
        ("down", names[2:], (shape.hidden, inner)),
    ):
        whole, read = (count, len(parts) * size[0], size[1]), block.fp8 if is_fp8 else block.tensor
        found[name] = _Stored(partial(joined, read, parts, size), whole, FP8 if is_fp8 else dtype)
        if is_fp8:
            scales = partial(joined, block.scales, parts, size)
            found[f"{name}_scales"] = _Stored(scales, blocks_of(whole), torch.float32)
    return found


def _names_of(config: Mapping[str, Any]) -> _Names:
    if (kind := str(config.get("model_type"))) not in TYPES:
        raise Unimplemented(
            f"Checkpoints of the model type {kind!r} are not read; those of {', '.join(TYPES)} "
            "are. Load the model with transformers, and use Layer.from_transformers."
        )
    return TYPES[kind]


def _dtype_of(config: Mapping[str, Any], router: Tensor) -> torch.dtype:
    """The config's, since some models keep their router in float32."""
    named = getattr(torch, str(config.get("dtype", config.get("torch_dtype"))), None)
    return named if named in FLOATS else router.dtype


def _is_fp8(quantization: Any) -> bool:
    if quantization is None:
        return False
    given = quantization if isinstance(quantization, Mapping) else {}
    method, blocks = given.get("quant_method"), given.get("weight_block_size")
    if (method, blocks) != ("fp8", [SCALE_BLOCK, SCALE_BLOCK]):
        raise Unimplemented(
            f"The checkpoint has quant_method {method!r} and weight_block_size {blocks}. The "
            f"only quantisation that is read is 'fp8' in blocks of {SCALE_BLOCK} x {SCALE_BLOCK}."
        )
    return True


def _require_the_usual_tensors(block: _Block, names: _Names, shape: ModelShape, layer: int) -> None:
    """From the index alone, so that every process refuses the same checkpoints."""
    listed = block.shards.files
    found = {name.removeprefix(block.prefix) for name in listed if name.startswith(block.prefix)}
    if not any(name.startswith("experts.") for name in found):
        pattern = re.compile(rf"model\.layers\.(\d+)\.{names.block}\.experts\.")
        others = sorted({int(match[1]) for match in map(pattern.match, listed) if match})
        where = f"Layers from {others[0]} to {others[-1]} have some." if others else "No layer has."
        raise InvalidArgument(f"Layer {layer} has no tensor in {block.prefix}experts. {where}")
    modules = [f"experts.{n}.{each}" for n in range(shape.experts) for each in names.matrices]
    modules += [f"{names.shared}.{each}" for each in _PLAIN if shape.shared_intermediate]
    wanted = {f"{each}.weight" for each in ("gate", *modules)}
    wanted |= {each for each in (names.correction_bias, names.shared_router) if each}
    if missing := wanted - found:
        raise InvalidArgument(
            f"The checkpoint in {block.shards.folder} lacks {block.prefix}{min(missing)}."
        )
    if unused := {name for name in found if name.removesuffix("_scale_inv") not in wanted}:
        raise Unimplemented(f"The layer has no use for {block.prefix}{min(unused)}.")
