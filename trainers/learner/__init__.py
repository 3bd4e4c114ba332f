"""The model and its optimiser, in this process or in one process for each GPU."""
