"""Loading, sessions, sharing and batching."""
