"""How samples and ratios are summed up."""

import numpy as np
from numpy.typing import ArrayLike


def latency_columns(samples_us: ArrayLike) -> dict[str, float]:
    """A row's median and spread."""
    low, median, high = np.percentile(np.asarray(samples_us), (10, 50, 90)).tolist()
    return {"latency_us": median, "latency_p10_us": low, "latency_p90_us": high}


def geometric_mean(ratios: ArrayLike) -> float:
    return float(np.exp(np.log(ratios).mean()))
