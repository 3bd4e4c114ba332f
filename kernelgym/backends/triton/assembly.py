"""The inline assembly that the interpreter can run: one of AMD's basic instructions on float32.

Kernels use these to keep the compiler from fusing a product into a sum.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.triton.numerics import Handle, multiply_add, to_float

_INSTRUCTIONS: dict[tuple[str, int], Callable[..., Any]] = {  # by name and number of operands
    ("v_mov_b32", 1): np.copy,
    ("v_add_f32", 2): np.add,
    ("v_sub_f32", 2): np.subtract,
    ("v_mul_f32", 2): np.multiply,
    ("v_fma_f32", 3): multiply_add,
}
_LINE = re.compile(r"\s*(\w+?)(?:_e32|_e64)?[ \t]+\$0((?:[ \t]*,[ \t]*\$[1-9])+)[ \t]*(?:;[^\n]*)?\s*")


def run_assembly(text: str, constraints: str, args: Sequence[Handle], types: Sequence[Any], pack: int) -> Handle:
    """Return the instruction's result, or raise `UnsupportedError` for any other assembly."""
    plain = pack == 1 and constraints.replace(" ", "").replace("&", "") == "=v" + ",v" * len(args)
    in_float32 = len(types) == 1 and all(dtype.scalar.is_fp32() for dtype in (*types, *(arg.dtype for arg in args)))
    if plain and in_float32 and (line := _LINE.fullmatch(text)):
        places = [int(place) - 1 for place in re.findall(r"\d", line[2])]
        if max(places) < len(args) and (instruction := _INSTRUCTIONS.get((line[1], len(places)))):
            return to_float(instruction(*(args[place].data for place in places)), tl.float32)
    raise UnsupportedError("the simulator cannot run this inline assembly")
