"""The progress bar of long work, in a terminal or a notebook."""

import os
from typing import Any

from tqdm.auto import tqdm

# Set by `workbench report`, whose pages would otherwise keep a bar that is frozen at 0%.
QUIET = "WORKBENCH_NO_PROGRESS"


def progress_bar(title: str, total: int, shown: bool = True) -> Any:
    quiet = not shown or QUIET in os.environ
    return tqdm(desc=title, total=total, disable=quiet, leave=False, delay=0.5)
