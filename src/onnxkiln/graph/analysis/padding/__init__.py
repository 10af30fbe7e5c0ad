"""The proof that a padded row may run at its own length, and the bounds that it rests on."""
