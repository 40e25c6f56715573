"""Plots, panels and the cell magic."""
