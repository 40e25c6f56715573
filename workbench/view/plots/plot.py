"""One way to draw whatever the workbench returns."""

from collections.abc import Mapping

import pandas as pd

from workbench.checks.verdict import Verdict
from workbench.estimates.predict import ESTIMATE
from workbench.runtime.cpu.emulation import Traffic
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.timeline import Timeline
from workbench.view.estimate_plots import plot_estimates
from workbench.view.plots.comparison_plot import plot_comparison
from workbench.view.plots.rank_plots import plot_timeline, plot_traffic, plot_verdict
from workbench.view.plots.style import Plot
from workbench.view.plots.sweep_plot import plot_sweep


def plot(
    subject: pd.DataFrame | Timeline | Verdict | Traffic | Mapping[str, Traffic],
    metric: str | None = None,
) -> Plot:
    """A matplotlib figure of a sweep, a comparison, estimates, a timeline, a failed check or
    `world.traffic`.

    For a sweep, `metric` is `latency_us`, `busbw`, `algbw`, `wire_bytes` or `messages`; by
    default the first of these that it has.
    """
    if isinstance(subject, pd.DataFrame):
        if "verdict" in subject:
            return plot_comparison(subject)
        if set(subject.get("topology", ())) == {ESTIMATE}:
            return plot_estimates(subject, metric)
        return plot_sweep(subject, metric)
    if isinstance(subject, Timeline):
        return plot_timeline(subject)
    if isinstance(subject, Verdict):
        return plot_verdict(subject)
    named = subject if isinstance(subject, Mapping) else {"": subject}
    if named and all(isinstance(each, Traffic) for each in named.values()):
        return plot_traffic(named)
    raise InvalidArgument(f"Cannot plot a {type(subject).__name__}.")
