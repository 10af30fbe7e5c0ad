"""Exports for the browser: a model as WebAssembly, with JavaScript as its host."""
