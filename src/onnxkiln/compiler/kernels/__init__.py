"""The kernel templates, and the code that walks a plan."""
