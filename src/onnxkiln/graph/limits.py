"""The most that a model may ask for. Each limit lies far above any real model."""

MOST_NODES = 500_000  # With subgraphs counted and functions inlined.
DEEPEST_NESTING = 30  # Subgraphs within subgraphs, and calls within calls.
HIGHEST_RANK = 32
LARGEST_TENSOR = 2**40  # In bytes.
LARGEST_SPARSE_TENSOR = 2**30  # In bytes, once it is dense.
