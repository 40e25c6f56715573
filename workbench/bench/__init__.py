"""Timing, sweeps, checks and stored results."""
