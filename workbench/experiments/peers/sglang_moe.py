"""SGLang's Triton fused MoE, in place of a layer's own routed experts.

It is spared its kernel that sorts the rows into blocks: that is done once, untimed. In FP8 its
activation and quantisation are our kernels.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from workbench import layers
from workbench.experiments.peers.wheels import SGLANG
from workbench.experiments.record import Unavailable
from workbench.moe import Layer
from workbench.moe.exchange.handles import Dispatched
from workbench.moe.product import SCALE_BLOCK
from workbench.moe.weights import FP8

# Columns, depth and stages of a block: the most common in its tuned settings for an H200.
BLOCKS = ((64, 128, 3), (64, 128, 5), (128, 128, 3), (64, 64, 5))
_UNUSED = (
    *("kernels.jit.utils", "srt.batch_invariant_ops", "srt.environ", "srt.layers.moe.utils"),
    *(f"kernels.ops.quantization.{name}" for name in ("fp8_kernel", "fp8_utils", "int8_kernel")),
    "srt.utils",
)


def missing() -> str | None:
    if not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return "It needs a GPU and Triton."
    return None if SGLANG.folder.is_dir() else "Run workbench doctor --build-peers."


def _imported(file: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"sglang_{file.stem}", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@cache
def _kernels() -> Any:
    """Its file of kernels. What that asks of the rest of the engine is answered here."""
    major = torch.cuda.get_device_capability()[0]
    answers = {"is_cuda": True, "is_hip": False, "is_sm90_supported": major == 9}
    answers |= {"is_arch_support_pdl": major >= 9, "is_batch_invariant_mode_enabled": False}
    engine = mock.Mock(**{f"{name}.return_value": each for name, each in answers.items()})
    engine.get_moe_padding_size.return_value = 0
    engine.ue8m0_to_fp32 = None  # named in a branch that float32 scales do not take
    folder = SGLANG.folder / "sglang/kernels"
    modules = {f"sglang.{name}": engine for name in _UNUSED}
    modules["sglang.kernels.numerics"] = _imported(folder / "numerics.py")
    importlib.import_module("triton.tools.tensor_descriptor")  # or the patch would unload it
    with mock.patch.dict(sys.modules, modules):
        return _imported(folder / "ops/moe/fused_moe_triton_kernels.py")


def _in_blocks(offsets: list[int], height: int, rows: int, device: torch.device) -> list[Tensor]:
    """Each block's rows, padded with `rows`; each block's expert; and the count of the first."""
    ids: list[int] = []
    experts: list[int] = []
    for expert, (first, end) in enumerate(pairwise(offsets)):
        ids += [*range(first, end), *[rows] * ((first - end) % height)]
        experts += [expert] * (len(ids) // height - len(experts))
    listed = ids or [rows], experts or [-1], [len(ids)]
    return [torch.tensor(each, dtype=torch.int32, device=device) for each in listed]


class FusedMoe:
    """For a bfloat16 layer. `offsets` are those that each of its batches will get, by rank."""

    def __init__(self, layer: Layer, offsets: Sequence[list[list[int]]]) -> None:
        shape, first = layer.shape, layer.experts[0].tensors
        self._layer, self._fp8 = layer, first["gate_up"].dtype == FP8
        clamps = shape.swiglu_limit is not None
        if not shape.gated or shape.activation != "silu" or shape.weights_inputs:
            raise Unavailable("Here it takes only experts with SwiGLU.")
        if clamps and (self._fp8 or shape.swiglu_clamp != "gpt_oss"):
            raise Unavailable("Here it clamps only as gpt-oss does, and not in FP8.")
        self._clamp = {"swiglu_alpha": shape.swiglu_slope, "swiglu_limit": shape.swiglu_limit}
        self._clamp = self._clamp if clamps else {}
        rows = layer.group.size * layer.exchange.max_tokens * shape.top_k
        self._height = 16 if rows <= 16 * shape.experts else 64
        self._blocks = [
            [
                _in_blocks(own, self._height, rows, device)
                for own, device in zip(batch, layer.group.devices, strict=True)
            ]
            for batch in offsets
        ]
        self._tensors = [dict(each.tensors) for each in layer.experts]
        for own in () if self._fp8 else self._tensors:  # its fused SwiGLU wants them interleaved
            own["gate_up"] = own["gate_up"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def routed_experts(self, batch: int, block: tuple[int, int, int]) -> Callable[[Any], Any]:
        def run(sent: Dispatched) -> list[Tensor]:
            group, project = self._layer.group, self._projection(batch, block, sent)
            if not self._fp8:
                inner = project("gate_up", sent.x, None, fuse_swiglu=True, **self._clamp)
                return project("down", inner, None)
            inner = layers.activation(group, project("gate_up", sent.x, sent.scales), gate_up=True)
            quantized = layers.quantize(group, inner, group_size=SCALE_BLOCK)
            return project("down", quantized.values, quantized.scales)

        return run

    def _projection(
        self, batch: int, block: tuple[int, int, int], sent: Dispatched
    ) -> Callable[..., list[Tensor]]:
        from triton import language

        world, (columns, depth, stages) = self._layer.group.world, block
        config = {"BLOCK_SIZE_M": self._height, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": depth}
        config |= {"GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": stages}

        def project(name: str, x: Any, scales: Any, **fused: Any) -> list[Tensor]:
            width = self._tensors[0][name].shape[1] // (2 if fused else 1)
            out = [own.new_empty((len(own), width), dtype=torch.bfloat16) for own in x]
            # It has a launch for each rank, and so on a shared GPU gets a stream for each.
            with world.rank_streams() if 1 < len(x) <= 8 else nullcontext():
                for index, own in enumerate(self._tensors):
                    with torch.cuda.stream(world.backend.stream_of(index)):
                        _kernels().invoke_fused_moe_kernel(
                            *(x[index], own[name], None, out[index], scales and scales[index]),
                            *(own.get(f"{name}_scales"), None, sent.weights[index][:, None]),
                            *(sent.ids[index], *self._blocks[batch][index], False, 1, config),
                            *(language.bfloat16, self._fp8, False, False, False, False),
                            block_shape=[SCALE_BLOCK] * 2 if self._fp8 else None,
                            **fused,
                        )
            return out

        return project
