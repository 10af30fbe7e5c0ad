"""Comparing a prepared or rewritten model with its source."""
