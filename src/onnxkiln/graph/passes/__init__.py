"""The rewrites, one family a file. `pipeline` lists them in order."""
