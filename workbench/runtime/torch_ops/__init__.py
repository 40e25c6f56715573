"""Turns a call that `torch.compile` is tracing into one custom op."""
