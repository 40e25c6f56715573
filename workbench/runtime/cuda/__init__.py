"""The GPU backend: NVRTC, and launches through the driver."""
