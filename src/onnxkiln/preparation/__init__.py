"""The child process that prepares a model, its supervisor, and the precision search."""
