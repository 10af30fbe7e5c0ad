"""The Batcher: Futures, deadlines, stacking and worker threads around the scheduler."""
