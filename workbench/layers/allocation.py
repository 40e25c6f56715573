"""Typed errors for the calls that make tensors of a user's size on a user's device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from workbench.runtime.errors import InvalidArgument, ResourceExhausted


def require_device(device: Any) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:  # a build without CUDA asserts
        cause = str(error).partition("\n")[0]
        raise InvalidArgument(f"device={device!r} cannot be used: {cause}") from None


@contextmanager
def allocating(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # torch has a class for a GPU's memory, and only a message for the host's.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise ResourceExhausted(f"No memory for {what}.") from error
