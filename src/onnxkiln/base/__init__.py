"""Errors, tensor specs, options and facts about the host."""
