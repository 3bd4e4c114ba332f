"""A stand-in for the CUDA driver, and the tests that run on it."""
