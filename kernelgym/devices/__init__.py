"""The devices on which kernels run: their memory, their clocks and their estimated times."""
