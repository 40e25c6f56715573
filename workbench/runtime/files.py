"""Where the package's own files are, how it reads a user's, and how it never writes half of one."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import platformdirs

from workbench.runtime.errors import InvalidArgument

_PACKAGE = Path(__file__).resolve().parents[1]
INSTALLED = (_PACKAGE / "_assets").is_dir()
_ASSETS = _PACKAGE / "_assets" if INSTALLED else _PACKAGE.parent
KERNELS = _ASSETS / "kernels"
NOTEBOOKS = _ASSETS / "notebooks"
REFERENCE_RESULTS = _ASSETS / "reports" / "reference"


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """A user's file, or an error that says why it cannot be read."""
    try:
        if not path.is_file():
            raise InvalidArgument(f"{path} is not a file.")
        if path.stat().st_size > most_bytes:
            raise InvalidArgument(f"{path} is larger than the limit of {most_bytes >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, most_bytes: int) -> str:
    """A user's text file, in whichever Unicode encoding an editor or a shell saved it."""
    data = read_bytes(path, most_bytes)
    return data.decode(json.detect_encoding(data), errors="replace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}-{path.name}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def kernel_source_hash() -> str:
    """Covers all that runs on the GPU."""
    paths = sorted(KERNELS.glob("*/*.cu*"))
    return digest([(path.relative_to(KERNELS).as_posix(), path.read_bytes()) for path in paths])


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="workbench-")


def cache_directory() -> Path:
    """WORKBENCH_CACHE_DIR or the user's cache; a temporary one if that is read-only."""
    path = Path(os.environ.get("WORKBENCH_CACHE_DIR") or platformdirs.user_cache_dir("workbench"))
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(_scratch().name)
    return path.resolve() if os.access(path, os.W_OK) else Path(_scratch().name)


def cached(name: str, key: tuple[object, ...], build: Callable[[Path], object]) -> Path:
    """The cache's file for `key`, built if missing. Processes that race each build a whole one."""
    path = cache_directory() / "kernels" / f"{digest(*key)}-{name}"
    if not path.is_file() or path.stat().st_size == 0:
        with replacing(path) as draft:
            build(draft)
    return path
