"""Turns a graph into object code, packed weights and a plan."""
