"""The load balancer's notebook: its loads, the plans for them, and the sentences about those."""

from functools import cached_property
from typing import Any

import pandas as pd
import torch
from IPython.display import Markdown
from torch import Tensor

from workbench import balance
from workbench.balance import Placement
from workbench.balance.planning.policy import Replay
from workbench.bench.sweep import sweep
from workbench.experiments.studies.balance import COUNTED, LIVE, expert_time
from workbench.formats.results import reference_results
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import ceil_div, require_integer
from workbench.view.article import parse_value
from workbench.view.plots.style import counted, measured_on, origin

NONE, GREEDY, OURS = "no balancing", "greedy", "workbench"
_SYNTHETIC_SHAPE = 6, 6, 256
_SAMPLE_LAYERS = 2  # for the figures that plan many times
_AS_GOOD = 1.02  # times the least; a smaller gain is not worth the memory
_BATCH_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)


def _read(paths: object) -> Tensor:
    listed = parse_value(paths)
    return balance.read_workloads(*map(str, listed if isinstance(listed, list) else [paths]))


def plans_for(loads: Tensor, ranks: int, slots_per_rank: int) -> dict[str, Placement]:
    return {
        NONE: Placement.contiguous(loads.shape[2], ranks=ranks, layers=loads.shape[1]),
        GREEDY: balance.plan(loads, ranks, slots_per_rank, method="greedy"),
        OURS: balance.plan(loads, ranks, slots_per_rank),
    }


class Study:
    """Plans for `loads`, judged on `unseen`: each a path, or a list of them.

    Without `loads` both are synthetic. Without `unseen`, the last of several `loads` is held out.
    """

    def __init__(
        self, loads: object, unseen: object, ranks: object, slots_per_rank: object
    ) -> None:
        if loads is None and unseen is not None:
            raise InvalidArgument("unseen needs loads, which the placements are planned for.")
        self.is_synthetic, self.judged = loads is None, "unseen"
        self.source = "Synthetic loads, which stand for no model"
        if loads is None:
            fit, held_out = balance.synthetic_loads(*_SYNTHETIC_SHAPE).split(4)
        else:
            fit, self.source = _read(loads), f"Loads from {loads}"
            held_out = fit[-1:] if unseen is None else _read(unseen)
            if unseen is None and len(fit) == 1:
                self.source += ", with nothing unseen: the plans are judged on the same loads"
                self.judged = "fitted"
            fit = fit[:-1] if unseen is None and len(fit) > 1 else fit
        if fit.shape[1:] != held_out.shape[1:]:
            raise InvalidArgument(
                f"loads has {list(fit.shape[1:])} layers and experts, but unseen has "
                f"{list(held_out.shape[1:])}."
            )
        busy = fit.any(2).any(0) & held_out.any(2).all(0)
        if not busy.any():
            raise InvalidArgument("No layer has counts in both loads and unseen.")
        self.layer_ids: list[int] = busy.nonzero().flatten().tolist()
        self.fit, self.unseen, self.experts = fit[:, busy], held_out[:, busy], fit.shape[2]
        listed = parse_value(ranks)
        self.ranks = require_integer("ranks", listed[-1] if isinstance(listed, list) else listed, 1)
        usual = ceil_div(9 * self.experts, 8 * self.ranks)
        wanted = min(usual, self.experts) if slots_per_rank is None else parse_value(slots_per_rank)
        self.slots_per_rank = require_integer("slots_per_rank", wanted, 1)
        self._sample = slice(None, None, ceil_div(len(self.layer_ids), _SAMPLE_LAYERS))

    @property
    def caption(self) -> str:
        return f"{self.source}. {self.ranks} ranks of {self.slots_per_rank} slots; token counts."

    @cached_property
    def placements(self) -> dict[str, Placement]:
        return plans_for(self.fit, self.ranks, self.slots_per_rank)

    @cached_property
    def typical_layer(self) -> int:
        """The one with the median imbalance, without balancing, on the first unseen workload."""
        return int(self.placements[NONE].imbalance(self.unseen[0]).median(0).indices)

    def summary(self) -> pd.DataFrame:
        def wasted(placement: Placement) -> int:
            held = placement.slot_to_expert.view(placement.layers, placement.ranks, -1)
            return int((held.sort().values.diff() == 0).flatten(1).any(1).sum())

        rows = {
            name: {
                "imbalance, fitted": float(placement.imbalance(self.fit).mean()),
                f"imbalance, {self.judged}": float(placement.imbalance(self.unseen).mean()),
                "layers with two replicas on a rank": wasted(placement),
            }
            for name, placement in self.placements.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").round(3)

    def findings(self) -> Markdown:
        above = self.summary()[f"imbalance, {self.judged}"]
        opening = f"On the {'synthetic ' * self.is_synthetic}workloads that were held out"
        if self.judged == "fitted":
            opening = (
                "With one workload **nothing was held out**, and other traffic will fare worse. On "
                "the very loads that were planned for"
            )
        return Markdown(
            f"{opening}, the busiest of {self.ranks} ranks has {above[NONE]:.0%} more tokens than "
            f"the mean without balancing, {above[GREEDY]:.1%} with the greedy plan and "
            f"**{above[OURS]:.1%}** with ours."
        )

    def by_spare_slots(self) -> pd.DataFrame:
        """Imbalance on unseen loads, by the number of spare slots."""
        rows = {}
        for each in self._slot_counts():
            plans = plans_for(self.fit[:, self._sample], self.ranks, each)
            rows[each * self.ranks - self.experts] = self._means(
                plans, self.unseen[:, self._sample]
            )
        return pd.DataFrame.from_dict(rows, orient="index")

    def by_batch_size(self) -> pd.DataFrame:
        """Imbalance of one step on unseen loads, by the tokens of a rank."""
        plans = {name: placement[self._sample] for name, placement in self.placements.items()}
        rows = {n: self._means(plans, self.unseen[:, self._sample], n) for n in _BATCH_TOKENS}
        return pd.DataFrame.from_dict(rows, orient="index")

    def between_nodes(self, nodes: Any, groups: Any) -> pd.DataFrame | Markdown:
        nodes = require_integer("nodes", parse_value(nodes), 1)
        groups = require_integer("groups", parse_value(groups), 1)
        fit, unseen = self.fit[:, self._sample], self.unseen[:, self._sample]
        shape = fit, self.ranks, self.slots_per_rank
        try:
            plans = {
                "hierarchical": balance.plan(
                    *shape, method="hierarchical", nodes=nodes, groups=groups
                ),
                f"{OURS}, groups on nodes": balance.plan(*shape, nodes=nodes, groups=groups),
                f"{OURS}, free": self.placements[OURS][self._sample],
            }
        except InvalidArgument as error:
            return Markdown(f"Left out: {error}")
        top_k = min(8, self.experts // groups * ceil_div(groups, 2))
        reached = {
            name: float(
                balance.node_traffic(p, unseen, nodes=nodes, groups=groups, top_k=top_k).mean()
            )
            for name, p in plans.items()
        }
        columns = {f"imbalance, {self.judged}": self._means(plans, unseen)}
        return pd.DataFrame(columns | {"other nodes that a token reaches": reached}).round(3)

    def drift(self) -> Replay:
        """From the first fitted workload, which alone is planned for, through the unseen ones."""
        path = torch.cat([self.fit[:1], self.unseen])[:, self._sample]
        return balance.replay(balance.plan(path[0], self.ranks, self.slots_per_rank), path)

    def expert_times(self, on_gpu: bool, source: str | None = None) -> pd.DataFrame:
        """Measured for your loads on a GPU; otherwise the stored results."""
        if self.is_synthetic or not on_gpu:
            return reference_results("expert_time")
        plans = {name: each[self.typical_layer] for name, each in self.placements.items()}
        return self._timed(plans, (128, 1024), source)

    def times_by_spare_slots(self, on_gpu: bool, source: str | None = None) -> pd.DataFrame:
        """For our plans with more and more slots, each named by its spare ones.

        Without a GPU these are the stored results.
        """
        if not on_gpu:
            return reference_results("spare_slots")
        loads = self.fit[:, self.typical_layer, None]
        plans = {
            str(each * self.ranks - self.experts): balance.plan(loads, self.ranks, each)[0]
            for each in self._slot_counts()
        }
        return self._timed(plans, (1, 16, 128, 1024), source)

    def _slot_counts(self) -> range:
        least, step = ceil_div(self.experts, self.ranks), ceil_div(self.experts, 8 * self.ranks)
        return range(least, min(least + 4 * step, self.experts + 1), step)

    def _timed(
        self, plans: dict[str, Placement], tokens: tuple[int, ...], source: str | None
    ) -> pd.DataFrame:
        named = f"{source or self.source}, layer {self.layer_ids[self.typical_layer]}"
        record = expert_time(plans, self.unseen[0, self.typical_layer], named)
        method: Any = {"mode": "in_context", "samples": 3, "calls": 2}
        return sweep(record, tokens=tokens, rank=range(self.ranks), **method)

    @staticmethod
    def _means(
        plans: dict[str, Placement], loads: Tensor, tokens: int | None = None
    ) -> dict[str, float]:
        return {name: float(plan.imbalance(loads, tokens).mean()) for name, plan in plans.items()}


def slowest_ranks(table: pd.DataFrame) -> pd.DataFrame:
    """Of `times_by_spare_slots`: what a step waits for, by tokens and then by spare slots."""
    spare = table.assign(spare=table.contender.astype(int))
    return spare.pivot_table("latency_us", "tokens", "spare", "max")


def spare_slot_findings(table: pd.DataFrame) -> Markdown:
    lines = [f"{origin(table)}:\n"]
    for tokens, times in slowest_ranks(table).iterrows():
        best = times.index[times <= _AS_GOOD * times.min()][0]
        lines.append(
            f"- With {counted(f'{tokens:,}', 'token')} a rank, **{best} spare slots** are enough: "
            f"{times[best]:,.0f} µs, where the range is {times.min():,.0f} to {times.max():,.0f}."
        )
    return Markdown("\n".join(lines))


def cost_findings(steps: pd.DataFrame) -> Markdown:
    def span(name: str) -> str:
        added = steps[steps.contender == name].added_us
        return f"{added.min():.1f} to {added.max():.1f} µs"

    return Markdown(
        f"Stored results ({measured_on(steps)}): at "
        f"{steps.tokens.min()} to {steps.tokens.max()} tokens a rank, statistics and routing add "
        f"**{span(COUNTED)}** to a layer's step. With the two signals, the live balancer adds "
        f"{span(LIVE)}."
    )
