"""Decides what is stored and fused, and writes the plan."""
