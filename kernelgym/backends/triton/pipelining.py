"""Reads from a compiled kernel which of its loads are pipelined.

`num_stages` is only a request. The compiler grants it for some loads in some loops, so the request earns nothing.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

MOST_STAGES = 4  # by then, a loop's own work hides what is left of the wait
_LOCATION = re.compile(r'^(#loc\d*) = loc\((?:"[^"\n]*":(\d+):|.*?(#loc\d*))', re.MULTILINE)
_LOAD = re.compile(r"\b(tt\.load|async_copy_global_to_local|async_tma_copy_global_to_local) .*loc\((#loc\d*)\)$", re.M)


@cache
def stages_by_line(compiled: Any) -> Mapping[int, int]:
    """For each source line whose loads are all asynchronous, how many copies of them the compiler keeps in flight."""
    code = "" if compiled is None else compiled.asm["ttgir"]
    if "copy_global_to_local" not in code:
        return {}
    locations = {name: line or inner for name, line, inner in _LOCATION.findall(code)}
    copies, blocking = Counter[int](), set[int]()
    for operation, location in _LOAD.findall(code):
        while location in locations:
            location = locations[location]
        if not location.isdigit():
            continue
        if operation == "tt.load":
            blocking.add(int(location))
        else:
            copies[int(location)] += 1
    return {line: min(count, MOST_STAGES) for line, count in copies.items() if line not in blocking}
