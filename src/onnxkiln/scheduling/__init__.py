"""Groups work into batches: for the Batcher, for generation and for padded rows."""
