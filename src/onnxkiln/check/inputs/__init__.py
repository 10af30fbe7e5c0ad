"""Generated inputs: a search for valid ones, and for more that cover every branch and output."""
