"""A panel whose controls are the keyword arguments of one call that gives a plot."""

from collections.abc import Callable, Sequence
from typing import Any

from workbench.view.panels.frame import Frame, control
from workbench.view.plots.style import Plot


class CallPanel(Frame):
    """Each argument is (choices, first value). `name` is how the notebook spells `draw`."""

    def __init__(
        self, name: str, draw: Callable[..., Plot], **arguments: tuple[Sequence[Any], Any]
    ) -> None:
        self._name, self._plot = name, draw
        super().__init__({key: control(key, *offer) for key, offer in arguments.items()})

    def _draw(self, **chosen: Any) -> tuple[bytes, str]:
        arguments = ", ".join(f"{key}={value!r}" for key, value in chosen.items())
        return self._plot(**chosen).png(), f"{self._name}({arguments})"
