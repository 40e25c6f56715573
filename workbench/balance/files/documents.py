"""The JSON and `.pt` files in which engines keep a dict."""

import io
import json
from pathlib import Path
from typing import Any

import torch

from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import read_bytes, read_text

MAX_TEXT_BYTES = 64 << 20
MAX_BINARY_BYTES = 512 << 20
TORCH_SUFFIXES = (".pt", ".pth")


def read_document(path: Path) -> Any:
    if path.suffix.lower() in TORCH_SUFFIXES:
        data = io.BytesIO(read_bytes(path, MAX_BINARY_BYTES))
        try:
            return torch.load(data, map_location="cpu", weights_only=True)
        except Exception:  # a damaged archive can raise nearly anything
            raise InvalidArgument(
                f"{path} is damaged, or holds objects other than tensors, numbers, lists and "
                "dicts, which are never unpickled."
            ) from None
    text = read_text(path, MAX_TEXT_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if text.strip() else "empty"
        raise InvalidArgument(f"{path} is not JSON ({cause}).") from None


def entry(path: Path, document: Any, key: str) -> Any:
    """The value of `key`, in any letter case."""
    if not isinstance(document, dict):
        raise InvalidArgument(f'{path} holds a {type(document).__name__}, not a dict with "{key}".')
    for name, value in document.items():
        if str(name).strip().lower() == key:
            return value
    found = ", ".join(repr(name)[:40] for name in list(document)[:8]) or "none"
    raise InvalidArgument(f'{path} has no "{key}". Its keys: {found}.')
