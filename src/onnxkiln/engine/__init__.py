"""Runs a compiled model: its format, mapping, threads and host steps."""
