"""The peers' wheels, unpacked into the cache. Installing them would replace torch."""

import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from workbench.runtime import children
from workbench.runtime.errors import Unimplemented
from workbench.runtime.files import cache_directory

_SECONDS = 1800


class Wheel(NamedTuple):
    distribution: str
    version: str

    def __str__(self) -> str:
        return f"{self.distribution} {self.version}"

    @property
    def folder(self) -> Path:
        return cache_directory() / "wheels" / f"{self.distribution}-{self.version}"

    def fetch(self) -> Path:
        """Its folder, which is there only once it is whole."""
        if self.folder.is_dir():
            return self.folder
        self.folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as draft:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            wanted = f"{self.distribution}=={self.version}"
            status, log = children.run([*pip, "-q", "-d", draft, wanted], _SECONDS, None)
            if status:
                raise Unimplemented(f"pip cannot download {self}:\n{log[-1000:]}")
            with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as archive:
                archive.extractall(unpacked := Path(draft, "unpacked"))
            unpacked.rename(self.folder)
        return self.folder


FLASHINFER, SGLANG = Wheel("flashinfer-python", "0.7.8"), Wheel("sglang", "1.0.1")
