"""A small kernel that knows nothing of PDL, as most of a model's kernels do."""

import ctypes
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from workbench.runtime.cuda.driver import checked, load_function
from workbench.runtime.errors import CompileError
from workbench.runtime.jit import nvrtc
from workbench.runtime.jit.source import Translation

# A multiprocessor sets aside 1 KiB of shared memory for each block that it could hold. A kernel of
# narrower blocks needs more than some others leave, and would wait for blocks that wait for it.
THREADS = 256
_SOURCE = 'extern "C" __global__ void plain(float* x) { x[threadIdx.x] += 1; }'


@cache
def _function(gpu: int) -> Any:
    target = "sm_{}{}".format(*torch.cuda.get_device_capability(gpu))
    cubin = nvrtc.build("plain", Translation("plain", _SOURCE, {}), target, CompileError)
    return load_function(cubin, "plain", gpu, None)[0]


def launch(target: Tensor, stream: int) -> None:
    """Adds 1 to the first THREADS floats of `target`."""
    address = ctypes.c_void_p(target.data_ptr())
    arguments = ctypes.c_void_p(ctypes.addressof(address))
    with torch.cuda.device(target.device):
        grid = 1, 1, 1, THREADS, 1, 1
        function, queue = _function(target.device.index), driver.CUstream(stream)
        checked(driver.cuLaunchKernel(function, *grid, 0, queue, ctypes.addressof(arguments), 0))
