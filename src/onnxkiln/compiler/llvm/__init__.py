"""The vector builder, vector maths and instruction sets: the only code that writes IR."""
