"""The parts of the Batcher: jobs, their queue, their rows, and the threads that run them."""
