"""What every panel looks like: controls, a message, a picture, and the Python that draws it."""

import base64
import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from workbench.runtime.errors import WorkbenchError

STYLE = {"description_width": "125px"}


def control(label: str, choices: Sequence[Any], value: Any) -> Any:
    """A menu for words, and a slider for numbers."""
    shared = {"options": list(choices), "value": value, "description": label, "style": STYLE}
    if isinstance(value, str):
        return widgets.Dropdown(**shared)
    return widgets.SelectionSlider(**shared, continuous_update=False)


class Frame(widgets.VBox):  # type: ignore[misc]
    """`controls` holds the widgets by name, and `code` the Python for what is shown.

    A subclass gives `_draw`. It is called at once, and again whenever a control changes.
    """

    def __init__(self, controls: dict[str, Any], status: Sequence[Any] = ()) -> None:
        self.controls, self.code, self._code = controls, "", widgets.HTML()
        self.picture, self.message = widgets.Image(format="png"), widgets.HTML()
        self.picture.layout = widgets.Layout(max_width="100%", object_fit="contain")
        top = widgets.Box(list(controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([top, *status, self.message, self.picture, self._code])
        self.add_class("workbench-panel")
        self._refresh()
        for each in controls.values():
            each.observe(self._on_change, "value")

    def _draw(self, **chosen: Any) -> tuple[bytes, str]:
        """A PNG for these values of the controls, and its code."""
        raise NotImplementedError

    def _chosen(self) -> dict[str, Any]:
        return {name: each.value for name, each in self.controls.items()}

    def _on_change(self, change: object) -> None:
        self._refresh()

    def _refresh(self) -> None:
        try:
            self._show(*self._draw(**self._chosen()))
        except WorkbenchError as error:
            self._show(None, "", str(error))

    def _show(self, png: bytes | None, code: str, sentence: str = "") -> None:
        """Without a picture the earlier one goes, since it would pass for that of the controls."""
        self.picture.value, self.picture.layout.display = png or b"", None if png else "none"
        self.message.value, self.code = html.escape(sentence), code
        style = "white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.4"
        self._code.value = f"<pre style='{style}'>{html.escape(code)}</pre>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With the first picture, for a page or a viewer that has no widgets."""
        picture = base64.b64encode(self.picture.value).decode()
        return {
            **super()._repr_mimebundle_(**options),
            **({"image/png": picture} if picture else {}),
        }
