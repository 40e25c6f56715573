"""Sequences of calls that no experiment makes, though steps of our protocols exist for them."""

from collections.abc import Callable

import torch

from workbench.collectives.all_reduce.api import all_reduce, all_reduce_rmsnorm
from workbench.collectives.helix.api import helix_all_to_all
from workbench.moe import Exchange
from workbench.onesided import Port
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.world import World

Scenario = Callable[[World], None]

_ESCAPED_WORD = 0x7FA57FA4  # kernels/protocols/escape.cuh
_RELAY = """
#include "device/port.cuh"

// Each block puts its part to the next rank, and then gets the next rank's. Other threads touch a
// word than those that move it.
__global__ void relay(const wb::PortHandle* handle, const wb::WindowHandle* source,
                      const wb::WindowHandle* destination) {
  wb::Port port(handle);
  const wb::Team team = wb::Team::block();
  const int rank = port.rank(), next = (rank + 1) % port.size();
  const int previous = (rank + port.size() - 1) % port.size();
  const int first = blockIdx.x * blockDim.x, word = first + blockDim.x - 1 - threadIdx.x;
  const int PUT = 2 * blockIdx.x, READY = PUT + 1;
  int &sent = source->data<int>()[word], &received = destination->data<int>()[word];

  sent = rank;
  port.put(port.at<int>(next, destination) + first, port.at<int>(rank, source) + first, blockDim.x,
           {PUT, PUT}, team);
  port.wait_counter(PUT, 1, team);
  sent = 0;
  port.take_signal(previous, PUT, 1, team);
  sent = received;
  port.signal(previous, READY, team);
  port.take_signal(next, READY, 1, team);
  port.get(port.at<int>(rank, destination) + first, port.at<int>(next, source) + first, blockDim.x,
           team);
  port.flush(team);
  ++received;
  // Each warp gets for itself, and one flush of the block covers them all.
  const int own = first + threadIdx.x / 32 * 32;
  __syncthreads();
  port.get(port.at<int>(rank, destination) + own, port.at<int>(next, source) + own, 32,
           wb::Team::warp());
  port.flush(team);
  ++received;
}
"""


def mixed_kernels(world: World) -> None:
    """They share a workspace, and the staged sum puts before it has heard from any peer."""
    x = [torch.ones(4, 256) for _ in world.devices]
    for _ in range(2):
        all_reduce(world, [torch.ones(4096) for _ in x], algorithm="staged")
        all_reduce_rmsnorm(world, x, x[0][0], algorithm="staged")
        all_reduce(world, [torch.ones(4096) for _ in x], algorithm="staged")


def escaped_words(world: World) -> None:
    bits = [torch.full((2, world.size, 8), _ESCAPED_WORD, dtype=torch.int32) for _ in world.devices]
    stats = [torch.ones(2, world.size, 2) for _ in bits]
    helix_all_to_all(world, [own.view(torch.bfloat16) for own in bits], stats)


def _exchange(world: World, kernel: str) -> tuple[Exchange, list[list[torch.Tensor]]]:
    """With the rows, ids and weights of a dispatch."""
    experts, tokens = 2 * world.size, 8
    x = [torch.ones(tokens, 64, dtype=torch.bfloat16) for _ in world.devices]
    ids = [torch.arange(2 * tokens, dtype=torch.int32).view(tokens, 2) % experts for _ in x]
    exchange = Exchange(
        world,
        experts=experts,
        hidden=64,
        top_k=2,
        max_tokens=tokens,
        in_flight=1,
        in_place=kernel == "moe_pull",
        kernel=Kernel.builtin(kernel),
    )
    return exchange, [x, ids, [torch.ones(tokens, 2) for _ in x]]


def rows_of_another_shape(world: World) -> None:
    """They go into a slot that a slower rank's combine may still be reading."""
    for name in ("moe_dispatch", "moe_dispatch_small"):
        exchange, (x, *routing) = _exchange(world, name)
        narrow = [(own[:, :32].contiguous(), own[:, :2].contiguous()) for own in x]
        sent = exchange.dispatch(x, *routing)
        exchange.combine(sent.x, sent)
        sent = exchange.dispatch(narrow, *routing)
        exchange.combine([own.new_zeros(world.size, *own.shape) for own in x], sent)


def slot_put_to_other_use(world: World) -> None:
    """As when its exchange is freed, while a slower rank may still be pulling from it."""
    exchange, given = _exchange(world, "moe_pull")
    sent = exchange.dispatch(*given)
    exchange.combine(sent.x, sent)
    rows = [own.view(-1).view(torch.uint8) for own in sent.x]
    Kernel.builtin("touch")(world, rows, rows[0].nbytes, 0, threads=32)


def teams_and_counters(world: World) -> None:
    relay = Kernel(_RELAY, file="relay.cu", blocks=2, threads=64)
    for transport in ("direct", "proxy"):
        port = Port(world, transport=transport)
        port.launch(relay, port.window(2 * 64 * 4), port.window(2 * 64 * 4))


# Each with the built-in kernels that it is there for.
SCENARIOS: dict[Scenario, tuple[str, ...]] = {
    mixed_kernels: ("norm_staged",),
    escaped_words: ("helix_small",),
    rows_of_another_shape: ("moe_dispatch", "moe_dispatch_small"),
    slot_put_to_other_use: ("moe_pull",),
    teams_and_counters: (),
}
