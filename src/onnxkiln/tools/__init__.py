"""The commands that study or rewrite a model, as functions."""
