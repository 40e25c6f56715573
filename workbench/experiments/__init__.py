"""One record for each operation. A module here that has `EXPERIMENTS` is found by itself."""

import importlib
import pkgutil
from functools import cache

from workbench.experiments.record import Experiment
from workbench.runtime.tensors import require_choice


@cache
def all_experiments() -> dict[str, Experiment]:
    modules = (
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    )
    return {each.name: each for module in modules for each in getattr(module, "EXPERIMENTS", ())}


def find_experiment(experiment: str | Experiment) -> Experiment:
    if isinstance(experiment, Experiment):
        return experiment
    require_choice("experiment", experiment, list(all_experiments()))
    return all_experiments()[experiment]
