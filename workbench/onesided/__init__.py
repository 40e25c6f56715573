"""One-sided communication that kernels start themselves. See docs/onesided.md."""

from workbench.onesided.port import Port, Window

__all__ = ["Port", "Window"]
