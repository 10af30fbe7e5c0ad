"""Lazy tensors: what each element is, before anything is stored or compiled."""
