"""Symmetric memory between processes, from torch, which also gives the multicast address."""

import glob
import os

import torch
import torch.distributed._symmetric_memory as symmetric_memory

from workbench.runtime.backend import Window
from workbench.runtime.processes import Processes, host_identity


def is_possible(processes: Processes, device: torch.device, share_a_gpu: bool) -> bool:
    if share_a_gpu:  # good for correctness only: such processes take turns in milliseconds
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    # Between hosts, handles travel only on an NVLink fabric, whose nodes have these channels.
    on_fabric = bool(glob.glob("/dev/nvidia-caps-imex-channels/channel*"))
    hosts, fabrics = zip(*processes.meet("hosts", [host_identity(), on_fabric]), strict=True)
    if len(set(hosts)) > 1 and not all(fabrics):
        return False
    try:
        symmetric_memory.rendezvous(symmetric_memory.empty(16, device=device), processes.group)
        mapped = True
    except RuntimeError:
        mapped = False
    return all(processes.meet("trial mapping", mapped))


def allocate(processes: Processes, device: torch.device, nbytes: int, multicast: bool) -> Window:
    memory = symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device)
    handle = symmetric_memory.rendezvous(memory, processes.group)
    memory.zero_()
    torch.cuda.synchronize(device)
    # It is zero on every rank before any writes to it, and the window that it replaces is idle.
    everywhere = all(processes.meet("mapped", multicast and bool(handle.multicast_ptr)))
    # torch may have cut it out of a larger block, at the same place on every rank.
    offset = memory.data_ptr() - handle.buffer_ptrs[processes.rank]
    bases = [base + offset for base in handle.buffer_ptrs]
    address = handle.multicast_ptr + offset if everywhere else 0
    return Window(nbytes, bases, [memory], address, [handle])
