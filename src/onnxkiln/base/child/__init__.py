"""Calls one of our functions in a fresh Python process.

The child is a module that ends with `serve(function)`, from `protocol.py`. The parent starts it
and calls it with `Child` or `Detached`, from `parent.py`. A fresh interpreter can be started from
any thread or daemon, needs no `__main__` guard in the user's program, and takes with it whatever
it imports, allocates or corrupts.
"""
