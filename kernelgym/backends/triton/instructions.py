"""Rough counts of a GPU's instructions for one lane of an operation. Plain arithmetic takes one."""

ACCESS = 4  # a load or a store, with its 64-bit address and its predicate
FLOAT_DIVISION = 4
SPECIAL_FUNCTION = 8  # exp, sin and the like
INTEGER_DIVISION = 20  # a GPU has no instruction for it
DIVISION_BY_CONSTANT = 3  # a multiplication and shifts
SHUFFLE = 2  # one round of a reduction within a warp
BARRIER = 64  # for each thread, when a reduction goes through shared memory to cross warps
