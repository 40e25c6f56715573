"""The MoE load balancer: plans where experts live, and moves them while a model runs."""

from workbench.balance.load_files import read_loads, read_workloads

__all__ = ["read_loads", "read_workloads"]
