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

THREADS = 256
_SOURCE = 'extern "C" __global__ void plain(float* x) { x[threadIdx.x] += 1; }'


@cache
def _function(gpu: int) -> Any:
    target = "sm_{}{}".format(*torch.cuda.get_device_capability(gpu))
    cubin = nvrtc.build("plain", Translation("plain", _SOURCE, {}), target, CompileError)
    function = load_function(cubin, "plain", gpu, None)[0]
    # A kernel that wants more shared memory than a busy multiprocessor has set aside waits until
    # that is idle, which never happens if its blocks are waiting for this rank.
    carve_out = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    checked(driver.cuFuncSetAttribute(function, carve_out, 0))
    return function


def launch(target: Tensor, stream: int) -> None:
    """Adds 1 to the first THREADS floats of `target`."""
    address = ctypes.c_void_p(target.data_ptr())
    arguments = ctypes.c_void_p(ctypes.addressof(address))
    with torch.cuda.device(target.device):
        grid = 1, 1, 1, THREADS, 1, 1
        function, queue = _function(target.device.index), driver.CUstream(stream)
        checked(driver.cuLaunchKernel(function, *grid, 0, queue, ctypes.addressof(arguments), 0))
