"""The places a model can run. Each states its facts, prepares and opens."""
