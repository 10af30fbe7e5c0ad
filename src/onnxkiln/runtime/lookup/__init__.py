"""From the model that a user names to a prepared one, in the cache or a .kiln file."""
