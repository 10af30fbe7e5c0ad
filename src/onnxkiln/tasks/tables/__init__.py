"""Tables in files: reading and writing them in batches, and running a model on their rows."""
