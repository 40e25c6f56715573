"""Parameters on the command line, which no fixed set of options can list."""

import re
import runpy
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from workbench.formats.parameters import split_list
from workbench.runtime.errors import InvalidArgument

AFTER_DASHES = "workbench.after_dashes"  # in a context's `meta`: the words after `--`


def parse(text: str) -> Any:
    items = split_list(text)
    return _parse_one(text.strip()) if items is None else list(map(_parse_one, items))


def _parse_one(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def split(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Plain words, and the parameters given as `-p KEY VALUE` or `--KEY VALUE`.

    A value with commas is a list.
    """
    plain: list[str] = []
    parameters: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            plain.append(word)
            continue
        if word != "-p" and not word.startswith("--"):
            raise InvalidArgument(f"There is no option {word}; see --help.")
        key, equals, value = (next(remaining, "") if word == "-p" else word[2:]).partition("=")
        text = value if equals else next(remaining, None)
        if text is None:
            option = f"-p {key}".strip() if word == "-p" else word.strip()
            raise InvalidArgument(f"{option} needs a value.")
        name, parsed = key.replace("-", "_"), parse(text)
        if parameters.setdefault(name, parsed) != parsed:
            raise InvalidArgument(
                f"{name} is given twice, as {parameters[name]} and as {parsed}. Write a list with "
                "commas, as in --ranks 2,4."
            )
    return plain, parameters


def resolve(name: Any) -> Any:
    """What `FILE.py:NAME` names, by running that file. Any other word stays as it is."""
    file, colon, variable = str(name).rpartition(":")
    if not colon and variable.endswith(".py"):
        raise InvalidArgument(f"Say which of its names is meant, as in {variable}:NAME.")
    if not file.endswith(".py"):
        return name
    if not Path(file).is_file():
        raise InvalidArgument(f"{file} is not a file.")
    if variable not in (names := _run(Path(file).resolve())):
        raise InvalidArgument(f"{file} defines no `{variable}`.")
    return names[variable]


@cache
def _run(file: Path) -> dict[str, Any]:
    sys.path.insert(0, str(file.parent))  # as `python FILE.py` does
    return runpy.run_path(str(file))
