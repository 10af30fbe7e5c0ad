"""Emitted code that is not a kernel: the plan walker and the thread pool."""
