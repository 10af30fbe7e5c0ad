"""The parts of the Batcher: submissions, their queue, their rows and the worker threads."""
