"""Chooses the gate's launch, and whether that also routes."""

from typing import NamedTuple

import torch

from workbench.balance.routing import Table
from workbench.runtime.errors import Unimplemented
from workbench.runtime.jit.source import Define
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div

KERNELS = ("moe_gate", "moe_gate_route")
_MOST_PER_LANE = 32  # kernels/moe/gate.cuh
_ROUTING_THREADS = 512  # in a cluster of 8, a warp for each bit of kernels/moe/moe_gate_route.cu
_FEW_TOKENS = 8  # more would queue for one multiprocessor's issue slots
_MOST_TOKENS = 96  # and these for a cluster's, for longer than a second launch takes


class Rule(NamedTuple):
    """How experts are chosen."""

    top_k: int
    scoring: str
    groups: int
    top_groups: int
    group_score: str
    normalize: bool


class Problem(NamedTuple):
    rule: Rule
    tokens: int
    experts: int
    dtype: torch.dtype
    has_bias: bool
    aligned: bool
    table: Table | None


def choose(share: Share, problem: Problem) -> Config:
    """It routes too while one cluster holds the tokens."""
    tokens, table, budget = problem.tokens, problem.table, share.budget
    constants = _constants(problem)
    defines: dict[str, Define] = {"T": problem.dtype}
    if problem.rule.scoring == "sqrtsoftplus":
        defines["SQRT_SOFTPLUS"] = True
    threads = min(128, budget.threads)
    blocks = max(min(ceil_div(32 * tokens, threads), 64 * budget.multiprocessors), 1)
    alone = Config("moe_gate", "a warp for each token", blocks, threads, 1, defines, constants)
    if table is None:
        return alone
    threads = min(_ROUTING_THREADS, 4 * budget.threads)

    def routing(blocks: int) -> Config:
        handed = 4 * blocks * threads // 32 * problem.rule.top_k
        return Config(
            "moe_gate_route",
            "one cluster holds the tokens",
            blocks,
            threads,
            blocks,
            defines,
            constants | {"slots": table.slots, "ranks": share.ranks},
            shared_bytes=16 * table.experts + table.nbytes + handed,
        )

    # Processes compile together, and their token counts may differ: all build every way.
    for config in (alone, routing(1), routing(budget.cluster)) if share.processes > 1 else ():
        share.resident(config)
    blocks = 1 if tokens <= min(_FEW_TOKENS, threads // 32) else budget.cluster
    return alone if tokens > min(_MOST_TOKENS, blocks * threads // 32) else routing(blocks)


def _constants(problem: Problem) -> dict[str, int]:
    rule, experts = problem.rule, problem.experts
    groups, top_groups = (rule.groups, rule.top_groups) if rule.top_groups < rule.groups else (1, 1)
    team = 32 >> (groups - 1).bit_length()
    per_lane = ceil_div(experts // groups, team)
    if per_lane > _MOST_PER_LANE:
        raise Unimplemented(
            f"The gate takes up to {team * _MOST_PER_LANE * groups} experts in {groups} groups, "
            f"not {experts}."
        )
    whole_packs = per_lane * 32 == experts and per_lane * problem.dtype.itemsize % 16 == 0
    return {
        "experts": experts,
        "top_k": rule.top_k,
        "groups": groups,
        "top_groups": top_groups,
        "team": team,
        "per_lane": per_lane,
        "two_best": rule.group_score == "top2" and experts > groups,
        "softmax": rule.scoring == "softmax",
        "normalize": rule.normalize,
        "has_bias": problem.has_bias,
        "aligned": whole_packs and problem.aligned,
    }
