"""The HTTP server and the Ray adapter."""
