"""Which kernel and which precision serve a product, a convolution or attention."""
