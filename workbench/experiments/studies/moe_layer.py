"""A whole MoE layer with random weights, beside the time that reading those weights takes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.experiments.compare import Comparison, compare_rows
from workbench.experiments.peers import sglang_moe
from workbench.experiments.record import (
    RANKS,
    TOKENS,
    Beside,
    Contender,
    Parameter,
    Point,
    Setting,
    Trial,
    Unavailable,
    study,
)
from workbench.experiments.studies.moe_stages import MODEL, MOST_ERROR, narrowed
from workbench.moe import Layer, Weights, reference
from workbench.moe.product import SCALE_BLOCK
from workbench.moe.weights import MATRICES
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.world import World

BATCHES = 4  # take turns, so that a call does not find its experts in L2
_CHECKED_TOKENS = 3
_MOST_FP8_ERROR = 0.08  # of a token's output; rounding its row to FP8 gives 0.04
_READ_BYTES = 2 << 30


class _Case:
    """With FP8 weights the rows travel in FP8 too."""

    def __init__(self, world: World, point: Point) -> None:
        self.device, self.fp8 = world.devices[0], point["weights"] == "fp8"
        self.shape = narrowed(point["model"]) if self.device.type == "cpu" else point["model"]
        if self.fp8 and self.device.type == "cpu":
            shared = 16 * bool(self.shape.shared_intermediate)
            self.shape = replace(self.shape, intermediate=16, shared_intermediate=shared)
        shape, tokens = self.shape, max(point["tokens"], 1)
        self.weights = Weights.random(shape, device=self.device)
        self.weights = self.weights.in_fp8() if self.fp8 else self.weights
        self.layer = Layer(world, shape, self.weights, max_tokens=tokens, in_flight=1, fp8=self.fp8)
        seeded = torch.Generator(self.device).manual_seed(0)
        size = BATCHES, world.size, tokens, shape.hidden
        self.x = torch.randn(size, generator=seeded, device=self.device).bfloat16()
        self.batches = [
            [batch[rank].to(at) for rank, at in zip(world.local_ranks, world.devices, strict=True)]
            for batch in self.x
        ]
        self.columns: dict[str, Any] = {
            "model": shape.name,
            "tokens": tokens,
            "hidden": shape.expert_hidden,
        }
        self.columns["weight_bytes"] = self._weight_bytes(world.size)

    def _weight_bytes(self, ranks: int) -> int:
        """Of the experts that a batch uses, and of the shared ones on each rank."""
        weights, shape = self.weights, self.shape
        logits = self.x.flatten(1, 2).float() @ weights.router.float().mT
        ids = [reference.gate(each, **shape.gate_options())[0] for each in logits]
        used = np.mean([len(each[each < shape.experts].unique()) for each in ids])
        times = dict(zip(MATRICES, [used / shape.experts] * 2 + [ranks] * 2, strict=True))
        parts = (
            (getattr(weights, name + suffix), count)
            for name, count in times.items()
            for suffix in ("", "_scales")
        )
        return int(sum(tensor.nbytes * count for tensor, count in parts if tensor is not None))

    def setting(self, layers: Sequence[Layer], **configuration: Any) -> Setting:
        """`layers` has one for each batch."""
        turns = cycle(range(BATCHES))

        def run() -> tuple[int, list[Tensor]]:
            return (turn := next(turns)), layers[turn](self.batches[turn])

        return Setting(
            run, configuration, judge=self._judge, columns=self.columns, beside=self._reading
        )

    def _judge(self, result: tuple[int, list[Tensor]]) -> Comparison:
        x, y = (
            torch.cat([own.to(self.device) for own in each])
            for each in (self.batches[result[0]], result[1])
        )
        picks = sorted(set(np.linspace(0, len(x) - 1, _CHECKED_TOKENS, dtype=int).tolist()))
        exact = reference.layer(x[picks].float(), self.weights, self.shape)
        return compare_rows(y[picks], exact, _MOST_FP8_ERROR if self.fp8 else MOST_ERROR)

    def _reading(self) -> Beside:
        data = torch.rand(_READ_BYTES // 4, device=self.device)
        gpus = self.layer.group.size if self.layer.group.world.topology == "multi-gpu" else 1
        share = self.columns["weight_bytes"] / gpus / data.nbytes
        return Beside(data.sum, lambda _, read: {"weight_floor_us": float(np.median(read) * share)})


@contextmanager
def _prepare(world: World, point: Point) -> Iterator[_Case]:
    try:
        case = _Case(world, point)
    except torch.OutOfMemoryError as error:
        name = point["model"].name
        raise ResourceExhausted(f"One layer of {name} does not fit: {error}") from error
    yield case


def _ours(case: _Case) -> Setting:
    return case.setting([case.layer] * BATCHES)


def _grouped_gemms(case: _Case) -> Setting:
    """The way that large batches take."""
    if case.fp8:
        raise Unavailable("torch has no grouped GEMM for FP8 blocks.")
    layer = copy.copy(case.layer)
    layer._most_streamed_rows = 0
    return case.setting([layer] * BATCHES)


def _sglang(trial: Trial) -> list[Setting]:
    case, offsets = trial.prepared, []
    if case.device.type == "cpu":
        raise Unavailable("It needs a GPU.")
    if case.fp8 and (
        case.shape.expert_hidden % SCALE_BLOCK or case.shape.intermediate % SCALE_BLOCK
    ):
        raise Unavailable("In FP8 it needs widths of whole blocks.")

    def with_experts(routed_experts: Callable[[Any], Any]) -> Any:
        vars(layer := copy.copy(case.layer))["routed_experts"] = routed_experts
        return layer

    def noting(sent: Any) -> Any:
        offsets.append([own.tolist() for own in sent.offsets])
        return case.layer.routed_experts(sent)

    for batch in case.batches:
        with_experts(noting)(batch)
    peer = sglang_moe.FusedMoe(case.layer, offsets)
    return [
        case.setting(
            [with_experts(peer.routed_experts(turn, block)) for turn in range(BATCHES)],
            block=list(block),
        )
        for block in sglang_moe.BLOCKS
    ]


_STUDY = study(
    "moe_layer",
    "One whole MoE layer, from its router to its combine.",
    (RANKS, MODEL, TOKENS, Parameter("weights", "bfloat16", ("bfloat16", "fp8"))),
    _prepare,
    {"workbench": _ours, "torch": _grouped_gemms},
)
_PEER = Contender("sglang", _sglang, missing=sglang_moe.missing)
EXPERIMENTS = (replace(_STUDY, contenders=(*_STUDY.contenders, _PEER)),)
