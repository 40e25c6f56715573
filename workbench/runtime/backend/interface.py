"""What a world needs from a backend, and the records that pass between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from workbench.runtime.backend.call import Call, Window
from workbench.runtime.backend.shortcut import Shortcut
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.jit.variant import Variant

MAX_RANK_STREAMS = 8
# Threads that fit on a multiprocessor at the 128 registers that our kernels may use.
_THREADS = 512
# A group's header (kernels/device/call.cuh), in bytes.
PEER_FAILED_BYTE, FIRST_FLAG_BYTE = 8 * 32, 8 * 176
FLAG_COUNT = 32768
HEADER_BYTES = FIRST_FLAG_BYTE + 8 * FLAG_COUNT


@dataclass(frozen=True)
class Budget:
    """One rank's share of its device, for a kernel whose blocks all have to be resident."""

    multiprocessors: int
    threads: int  # the most that a block should have
    cluster: int  # the most blocks that a cluster can have

    @staticmethod
    def of_gpu(multiprocessors: int, sharers: int, has_clusters: bool) -> "Budget":
        """For each of the ranks and groups that are `sharers` of one GPU."""
        threads = multiprocessors * _THREADS // sharers
        widest = min(_THREADS, 1 << max(threads.bit_length() - 1, 5))
        return Budget(max(threads // _THREADS, 1), widest, 8 if has_clusters else 1)


@dataclass(frozen=True, eq=False)
class HostWork:
    """What a host thread runs (kernels/host/thread.h), and on what."""

    file: str
    text: str
    index: int  # of the local rank that it serves
    rank: int
    words: Sequence[int]  # its `wb::host::Parameters`
    tensors: Sequence[torch.Tensor]  # all that it may touch, beside pinned memory and windows


class Backend(ABC):
    name: str
    topology: str
    device_name: str
    devices: list[torch.device]  # of the local ranks
    failures: int  # the address of the world's failure records
    fault: WorkbenchError | None = None  # what stopped a kernel, until reset

    @abstractmethod
    def allocate(self, nbytes: int) -> Window: ...

    @abstractmethod
    def allocate_on_host(self, nbytes: int) -> Window:
        """In pinned memory, which every rank's kernels and host threads can reach."""

    @abstractmethod
    def can_map(self) -> bool:
        """Whether all processes can map each other's memory. They all ask together."""

    @abstractmethod
    def host_memory(self, nbytes: int) -> torch.Tensor:
        """Zeroed bytes that kernels can write while the host reads them."""

    @abstractmethod
    def start_thread(self, work: HostWork) -> Callable[[], None]:
        """Start a host thread, and return what stops it."""

    def declare(self, name: str, memory: torch.Tensor, owner: int | None) -> None:
        """Tell the emulator of memory that kernels reach by address, for as long as it lives."""
        return

    def advance(self) -> None:
        """Comes between the polls of a Python thread: the emulator runs only when it is called."""
        return

    @abstractmethod
    def budget(self, sharers: int) -> Budget:
        """What a rank may use when `sharers` groups can be in flight."""

    @abstractmethod
    def resident_blocks(self, variant: Variant, sharers: int) -> int:
        """How many blocks of `variant` each rank can keep resident. Compiles it if need be."""

    @abstractmethod
    def submit(self, call: Call) -> None: ...

    def shortcut(self, call: Call) -> Shortcut | None:
        """The launch that `submit` has just made, with the conditions under which it would again.

        It holds no tensor or window.
        """
        return None

    @abstractmethod
    def synchronize(self) -> None: ...

    def is_capturing(self) -> bool:
        return False

    def stream_of(self, index: int) -> torch.cuda.Stream:
        """The stream that a local rank's launches go to now."""
        return torch.cuda.current_stream(self.devices[index])

    def note_foreign_launches(self, left_room: bool) -> None:
        """Another library's kernels, which wait and trigger early, are on the ranks' streams.

        `left_room` says that they take at most half of the GPU.
        """
        return

    def note_plain_launches(self) -> None:
        """Kernels that do not trigger early are on the ranks' streams."""
        return

    def compile_ahead(self, variants: Sequence[Variant]) -> None:
        """Compile side by side what is about to be used, where that saves time."""
        return

    def explain_failure(self) -> str:
        """More about the last failure than the kernels' own records say."""
        return ""

    @contextmanager
    def deferred(self) -> Iterator[None]:
        yield

    @contextmanager
    def rank_streams(self) -> Iterator[None]:
        yield

    @abstractmethod
    def reset(self) -> None:
        """Return once nothing is running or queued."""
