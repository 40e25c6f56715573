"""A workbench for the GPU kernels that hold multi-GPU LLM inference together."""

from workbench.collectives.all_reduce import all_reduce, all_reduce_rmsnorm
from workbench.runtime.errors import *
from workbench.runtime.kernel import Kernel
from workbench.runtime.world import World
