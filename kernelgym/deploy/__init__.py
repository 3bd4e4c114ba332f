"""Putting proved kernels to use: swapping them into a model, checking the whole model, and packaging them."""
