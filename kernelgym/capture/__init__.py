"""`kernelgym capture`: runs a model, and writes its costliest modules and functions as tasks."""
