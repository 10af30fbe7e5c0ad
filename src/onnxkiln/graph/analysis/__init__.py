"""What is certain about every value: its type, its shape and, for shape arithmetic, its elements.

Everything follows from the model's inputs and weights, and holds in every run that succeeds, also
with sizes of 0. Unknown is always an allowed answer, and a wrong one never is.
"""
