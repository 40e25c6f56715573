"""A panel that plans one layer of a study's loads, and draws its ranks."""

import html
from functools import cache

import ipywidgets as widgets

from workbench.runtime.errors import WorkbenchError
from workbench.runtime.tensors import ceil_div
from workbench.view.balance_plots import rank_loads
from workbench.view.balance_study import Study, plans_for

_RANKS = (2, 3, 4, 8, 16, 32, 64, 144, 320)


class PlannerPanel(widgets.VBox):  # type: ignore[misc]
    """`controls` holds the widgets by name, and `code` the Python for what is shown."""

    def __init__(self, study: Study) -> None:
        self._study, self.code = study, ""
        choices = {
            "ranks": (_RANKS, 4),
            "spare": (range(9), 1),
            "layer": (study.layer_ids, study.layer_ids[0]),
        }
        self.controls = {
            name: widgets.SelectionSlider(
                options=list(options),
                value=value,
                description="spare slots each" if name == "spare" else name,
                continuous_update=False,
                style={"description_width": "110px"},
            )
            for name, (options, value) in choices.items()
        }
        self.picture, self.message = widgets.Image(format="png"), widgets.HTML()
        self.picture.layout = widgets.Layout(max_width="100%", object_fit="contain")
        self._code, self._cached = widgets.HTML(), cache(self._draw)
        top = widgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([top, self.message, self.picture, self._code])
        self.add_class("workbench-panel")
        self._refresh()
        for control in self.controls.values():
            control.observe(self._refresh, "value")

    def _refresh(self, change: object = None) -> None:
        ranks, spare, layer = (control.value for control in self.controls.values())
        each = ceil_div(self._study.experts, ranks) + spare
        index = self._study.layer_ids.index(layer)
        try:
            self.picture.value, self.message.value = self._cached(ranks, each, index), ""
        except WorkbenchError as error:
            self.message.value = html.escape(str(error))
            return
        self.code = (
            f"placement = wb.balance.plan(study.fit[:, [{index}]], ranks={ranks}, "
            f"slots_per_rank={each})\nplacement.rank_loads(study.unseen[0, {index}])"
        )
        self._code.value = f"<pre style='white-space: pre-wrap'>{html.escape(self.code)}</pre>"

    def _draw(self, ranks: int, each: int, index: int) -> bytes:
        return rank_loads(
            self._study, plans_for(self._study.fit[:, [index]], ranks, each), index
        ).png()
