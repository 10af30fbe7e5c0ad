"""Microkernels: the inner loops of products, which keep a tile of sums in registers."""
