"""`Embedder` and `Reranker`: texts through an encoder, as sentence-transformers runs them."""
