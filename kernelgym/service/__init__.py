"""`kernelgym serve`: the pool over HTTP."""
