"""A panel that plans one layer of a study's loads, and draws its ranks."""

from functools import cache
from typing import Any

from workbench.runtime.tensors import ceil_div
from workbench.view.balance_plots import rank_loads
from workbench.view.balance_study import Study, plans_for
from workbench.view.panels.frame import Frame, control

_RANKS = (2, 3, 4, 8, 16, 32, 64, 144, 320)


class PlannerPanel(Frame):
    def __init__(self, study: Study) -> None:
        self._study, self._cached = study, cache(self._plot)
        spare = study.slots_per_rank - ceil_div(study.experts, study.ranks)
        controls = {
            "ranks": control("ranks", sorted({*_RANKS, study.ranks}), study.ranks),
            "spare": control("spare slots each", sorted({*range(9), spare}), spare),
            "layer": control("layer", study.layer_ids, study.layer_ids[0]),
        }
        super().__init__(controls)

    def _draw(self, **chosen: Any) -> tuple[bytes, str]:
        ranks, spare, layer = chosen.values()
        each = ceil_div(self._study.experts, ranks) + spare
        index = self._study.layer_ids.index(layer)
        return self._cached(ranks, each, index), (
            f"placement = wb.balance.plan(study.fit[:, [{index}]], ranks={ranks}, "
            f"slots_per_rank={each})\nplacement.rank_loads(study.unseen[0, {index}])"
        )

    def _plot(self, ranks: int, each: int, index: int) -> bytes:
        return rank_loads(
            self._study, plans_for(self._study.fit[:, [index]], ranks, each), index
        ).png()
