"""The records that kernels leave when they give up (kernels/device/failure.cuh), as errors."""

import zlib

import numpy as np
import torch

from workbench.runtime.errors import CollectiveTimeout, InvalidArgument, WorkbenchError

_RECORD = np.dtype(
    [(name, "<u4") for name in ("reason", "rank", "peer", "line", "ours", "theirs")]
    + [("file", "S40")]
)
_TIMEOUT, _MISMATCH, _OVERLAP, _PEER_FAILED = 1, 2, 3, 4
# A cause comes before its consequences.
_PRECEDENCE = (_OVERLAP, _MISMATCH, _TIMEOUT, _PEER_FAILED)
ADVICE = "Check that every rank makes the same calls in the same order, then call world.reset()."


class Failures:
    NBYTES = 65 * _RECORD.itemsize

    def __init__(self, memory: torch.Tensor, timeout: float) -> None:
        self.address = memory.data_ptr()
        self._bytes = memory.numpy()
        self._any = self._bytes.data
        self._timeout = timeout
        self._calls: dict[int, tuple[str, str]] = {}

    def signature(self, operation: str, details: str) -> int:
        """The number that stands for a call on the wire. It is the same in every process."""
        signature = zlib.crc32(f"{operation} {details}".encode())
        self._calls[signature] = operation, details
        return signature

    def any(self) -> bool:
        return self._any[0] != 0

    def clear(self) -> None:
        self._bytes[:] = 0

    def error(self, more: str) -> WorkbenchError:
        records = [record for record in self._bytes.view(_RECORD)[1:] if record["reason"]]
        record = min(records, key=lambda record: _PRECEDENCE.index(record["reason"]))
        reason, rank, peer, line, ours, theirs, file = record.tolist()
        operation, details = self._calls[ours]
        site = file.split(b"\0")[0].decode(errors="replace") + f":{line}"
        if reason == _OVERLAP:
            return InvalidArgument(
                f"{operation}: two calls on one group ran at once on rank {rank}. Replay a "
                "group's graphs on one stream, or give each its own world.duplicate(). "
                "Call world.reset() to go on."
            )
        if reason == _MISMATCH:
            other = " with ".join(self._calls.get(theirs, ["another call, size or split"]))
            return InvalidArgument(
                f"{operation}: ranks {rank} and {peer} disagree on the call. Rank {rank} made "
                f"{operation} with {details}; rank {peer} made {other}.\n{ADVICE}"
            )
        waited = f"waited {self._timeout:g} s" if reason == _TIMEOUT else "gave up waiting"
        return CollectiveTimeout(
            f"{operation}: rank {rank} {waited} for rank {peer} ({site}).\n{more}{ADVICE}"
        )
