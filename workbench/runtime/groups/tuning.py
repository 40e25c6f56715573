"""The tuning table: what `wb.tune` found to be fastest, for operations to look up.

An operation asks `world.tuning.choose(...)` while it plans a call, and gets a configuration: a dict
whose keys mean something to that operation alone. An empty one stands for its own rules.
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import platformdirs
from filelock import FileLock

from workbench.runtime.backend.interface import Backend, Budget
from workbench.runtime.backend.processes import Processes
from workbench.runtime.children import environment
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import digest, read_text, write_text
from workbench.runtime.jit.code_hash import changed_since

FILE_VARIABLE = "WORKBENCH_TUNING_FILE"
FORMAT, VERSION = "collective-workbench tuning", 2
# Version 1 has one hash for the source of all kernels. This is that of the release that wrote it.
_VERSION_1_SOURCE = "1bb5f0bd50cd609396bcc2b4"
_MAX_FILE_BYTES = 16 << 20
_LOCK_SECONDS = 60

Configuration = Mapping[str, int | str]


class Tuned(Protocol):
    """What the table needs of a group."""

    size: int
    multicasts: bool

    def budget(self) -> Budget: ...

    def forget_plans(self) -> None: ...


class Key(NamedTuple):
    case: str  # the operation, where it runs, and all of its shape but the size
    size: int


@dataclass(frozen=True)
class Entry:
    configuration: Configuration  # empty where nothing beat the defaults
    algorithm: str  # the fastest under the default launch rules; empty if there is no choice
    default_us: float
    tuned_us: float
    tried: int
    kernels: dict[str, str] = field(default_factory=dict)  # the code hashes of those that it timed


def tuning_file() -> Path:
    """Not in the cache, which may be deleted at any time."""
    default = platformdirs.user_data_path("workbench") / "tuning.json"
    return Path(os.environ.get(FILE_VARIABLE) or default).expanduser()


def using(path: Path) -> AbstractContextManager[None]:
    """Worlds made in the block, and child processes, take `path` for the tuning file."""
    return environment({FILE_VARIABLE: str(path)})


def current_checksum() -> str | None:
    """Identifies the entries that a new world would use, if there are any."""
    with suppress(InvalidArgument):
        rows = [row for row in _read(tuning_file()) if not changed_since(row["kernels"])]
        return _checksum(rows) if rows else None
    return None


class Tuning:
    """A world's copy of the table. All its processes use the file of the first."""

    def __init__(self, backend: Backend, processes: Processes, groups: Sequence[Tuned]) -> None:
        self._backend, self._groups = backend, groups
        self.path, self._writes = tuning_file(), processes.rank == 0
        with processes.busy():
            rows = _usable_rows(self.path) if self._writes else []
        self._cases: dict[str, dict[int, Entry]] = {}
        for row in processes.rendezvous("the tuning table", rows)[0]:
            self._cases.setdefault(row.pop("case"), {})[row.pop("size")] = _entry(row)
        self._trying: tuple[Configuration, list[Key]] | None = None

    def choose(self, group: Tuned, operation: str, size: int, **shape: int | str) -> Configuration:
        """The winner at `size`; or between two tuned sizes, the algorithm that won at both."""
        # A launch that fits one share of the GPU may not fit another.
        share = "x".join(map(str, astuple(group.budget())))
        place = [self._backend.device_name, self._backend.topology]
        place += ["multicast"] * group.multicasts
        named = {"ranks": group.size, "share": share, **dict(sorted(shape.items()))}
        case = ", ".join([operation, *place, *(f"{name}={each}" for name, each in named.items())])
        if self._trying is not None:
            self._trying[1].append(Key(case, size))
            return self._trying[0]
        entries = self._cases.get(case, {})
        if size in entries:
            return entries[size].configuration
        below = max((each for each in entries if each < size), default=None)
        above = min((each for each in entries if each > size), default=None)
        if below is None or above is None or entries[below].algorithm != entries[above].algorithm:
            return {}
        return {"algorithm": entries[below].algorithm} if entries[below].algorithm else {}

    def find(self, key: Key) -> Entry | None:
        return self._cases.get(key.case, {}).get(key.size)

    @contextmanager
    def trying(self, configuration: Configuration) -> Iterator[list[Key]]:
        """Calls in the block get `configuration`. Yields the keys that they have asked for."""
        asked: list[Key] = []
        before, self._trying = self._trying, (configuration, asked)
        self._replan()
        try:
            yield asked
        finally:
            self._trying = before
            self._replan()

    def keep(self, key: Key, entry: Entry) -> None:
        """Use `entry` from now on, and add it to the file."""
        self._cases.setdefault(key.case, {})[key.size] = entry
        self._replan()
        if self._writes:
            try:
                _add(self.path.resolve(), key._asdict() | asdict(entry))
            except OSError as error:
                cause = error.strerror or "another tuner keeps it locked"
                raise InvalidArgument(
                    f"Cannot write {self.path}: {cause}. {FILE_VARIABLE} names the file."
                ) from error

    def _replan(self) -> None:
        for group in self._groups:
            group.forget_plans()


def _usable_rows(path: Path) -> list[dict[str, Any]]:
    try:
        rows = _read(path)
    except InvalidArgument as error:
        warnings.warn(f"{error} It is ignored; wb.tune() replaces it.", stacklevel=6)
        return []
    usable = [row for row in rows if not changed_since(row["kernels"])]
    if changed := sorted({name for row in rows for name in changed_since(row["kernels"])}):
        warnings.warn(
            f"{len(rows) - len(usable)} of the {len(rows)} entries in {path} are outdated, since "
            f"the code of {', '.join(changed)} has changed. They are ignored; wb.tune() "
            "renews them.",
            stacklevel=6,
        )
    return usable


def _entry(row: Mapping[str, Any]) -> Entry:
    return Entry(**{name: row[name] for name in Entry.__dataclass_fields__})


def _checksum(rows: object) -> str:
    return digest(json.dumps(rows, sort_keys=True))


def _read(path: Path) -> list[dict[str, Any]]:
    if not os.path.exists(path):
        return []
    try:
        stored = json.loads(read_text(path, _MAX_FILE_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidArgument(f"The tuning file {path} is damaged ({error}).") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        problem = f'is something else: its "format" is not "{FORMAT}"'
    elif stored.get("version") not in (1, VERSION):
        problem = f"has version {stored.get('version')!r}, and this release reads 1 and {VERSION}"
    elif stored.get("checksum") != _checksum(stored.get("entries")):
        # So that no configuration is launched which was not checked.
        problem = "is damaged or was edited: its checksum is wrong"
    elif stored["version"] == 1:
        # Its entries do not name their kernels. They hold, unless those had been edited.
        edited = stored.get("kernel_source_hash") != _VERSION_1_SOURCE
        kernels = {"edited kernels": stored.get("kernel_source_hash")} if edited else {}
        return [row | {"kernels": kernels} for row in stored["entries"]]
    else:
        return list(stored["entries"])
    raise InvalidArgument(f"The tuning file {path} {problem}.")


def _add(path: Path, row: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A tuner on another GPU may be adding too.
    with FileLock(path.with_name(f".{path.name}.lock"), _LOCK_SECONDS):
        try:
            rows = _read(path)
        except InvalidArgument:
            rows = []
            if path.is_file():
                path.replace(path.with_name(f"{path.name}.old"))
        by_key = {(each["case"], each["size"]): each for each in [*rows, row]}
        rows = [by_key[key] for key in sorted(by_key)]
        stored = {
            "format": FORMAT,
            "version": VERSION,
            "checksum": _checksum(rows),
            "entries": rows,
        }
        write_text(path, json.dumps(stored, indent=1) + "\n")
