"""Worlds, symmetric memory and kernels, on the GPU and on the CPU emulator."""
