"""A panel whose controls are the keyword arguments of one call that gives a plot."""

import html
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from workbench.runtime.errors import WorkbenchError
from workbench.view.style import Plot


class CallPanel(widgets.VBox):  # type: ignore[misc]
    """Each argument is (choices, first value). `name` is how the notebook spells `draw`."""

    def __init__(
        self, name: str, draw: Callable[..., Plot], **arguments: tuple[Sequence[Any], Any]
    ) -> None:
        self._name, self._draw, self.code = name, draw, ""
        self.controls: dict[str, Any] = {}
        for key, (choices, value) in arguments.items():
            shared = {"options": list(choices), "value": value, "description": key}
            self.controls[key] = (
                widgets.Dropdown(**shared)
                if isinstance(value, str)
                else widgets.SelectionSlider(**shared, continuous_update=False)
            )
            self.controls[key].observe(self._refresh, "value")
        self.picture, self.message = widgets.Image(format="png"), widgets.HTML()
        self.picture.layout = widgets.Layout(max_width="100%", object_fit="contain")
        self._code = widgets.HTML()
        top = widgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([top, self.message, self.picture, self._code])
        self.add_class("workbench-panel")
        self._refresh()

    def _refresh(self, change: object = None) -> None:
        chosen = {key: control.value for key, control in self.controls.items()}
        try:
            self.picture.value, self.message.value = self._draw(**chosen).png(), ""
        except WorkbenchError as error:
            self.message.value = html.escape(str(error))
            return
        self.code = f"{self._name}({', '.join(f'{k}={v!r}' for k, v in chosen.items())})"
        self._code.value = f"<pre style='white-space: pre-wrap'>{html.escape(self.code)}</pre>"
