#!/bin/sh
# Prints what an eager call with out= costs the host: sh reports/host_cost.sh [BACKEND]
python - "${1:-cuda}" <<'PYTHON'
import statistics
import sys
import time

import torch

import workbench as wb


def host_us(world, call):
    samples = []
    for _ in range(11):
        world.synchronize()
        began = time.perf_counter()
        for _ in range(100):
            call()
        samples.append((time.perf_counter() - began) * 1e4)
    return statistics.median(samples[2:])


for ranks in (1, 2, 4, 8):
    with wb.World(ranks, backend=sys.argv[1]) as world:
        if world.topology == "emulated":  # pack the launch, and run nothing
            world.backend.submit = lambda call: call.pack(call.present, ranks, True)
        x, residual, out, summed = (
            [torch.randn(1, 7168, dtype=torch.bfloat16, device=d) for d in world.devices]
            for _ in range(4)
        )
        weight = x[0][0].clone()
        repeated, in_full = (
            host_us(world, lambda: f(world, x, weight, residual=residual, out=out, residual_out=summed))
            for f in (wb.all_reduce_rmsnorm, wb.all_reduce_rmsnorm.__wrapped__)
        )
        print(f"{world}: {repeated:.1f} us repeated, {in_full:.1f} us checked in full")
PYTHON
