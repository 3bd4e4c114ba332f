"""Finds the nearest name that Triton has, for one that a solution used and Triton lacks."""

import re
from difflib import get_close_matches

import triton
import triton.language as tl
from triton.language.extra import libdevice

_MISSING = re.compile(r"module '(triton[\w.]*)' has no attribute '(\w+)'")
_NAMESPACES = {"tl": tl, "tl.math": tl.math, "triton": triton, "triton.language.extra.libdevice": libdevice}
# Names from PyTorch or NumPy, whose counterparts are not spelled alike.
_COUNTERPARTS = {
    "mean": "tl.sum(x, axis) / count",
    "relu": "tl.maximum(x, 0)",
    "silu": "x * tl.sigmoid(x)",
    "matmul": "tl.dot",
    "mm": "tl.dot",
    "amax": "tl.max",
    "amin": "tl.min",
    "clip": "tl.clamp",
    "ones": "tl.full",
    "sign": "tl.where(x > 0, 1, tl.where(x < 0, -1, 0))",
    "concat": "one tl.store for each part",
    "prod": "tl.reduce with a function that multiplies",
    "norm": "tl.sqrt(tl.sum(x * x, axis))",
    "float": "tl.float32",
    "libdevice": "from triton.language.extra import libdevice",
    "square": "x * x",
    "transpose": "tl.trans",
    "unsqueeze": "tl.expand_dims",
}


def nearest_name(message: str) -> str | None:
    """A sentence that names what to use, if the error message is about a name that Triton lacks."""
    if not (missing := _MISSING.search(message)):
        return None
    name = missing[2]
    # An earlier namespace wins, so that `exp` is `tl.exp`.
    known = {n: f"{space}.{n}" for space, module in reversed(_NAMESPACES.items()) for n in dir(module) if n[0] != "_"}
    if name in _COUNTERPARTS:
        return f"Triton has no {name}. Use {_COUNTERPARTS[name]}."
    close = get_close_matches(name, known, n=1, cutoff=0.7)
    return f"The nearest name that Triton has is {known[close[0]]}." if close else None
