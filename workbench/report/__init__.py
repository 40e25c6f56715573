"""Runs notebooks through papermill, and makes pages of them."""
