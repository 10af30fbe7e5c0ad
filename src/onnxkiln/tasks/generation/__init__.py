"""`Generator`: tokens from an exported decoder, with its folder's tokenizer and settings."""
