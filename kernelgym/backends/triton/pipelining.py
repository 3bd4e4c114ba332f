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
    """For each source line, how many copies of its least pipelined load the compiler keeps in flight."""
    code = "" if compiled is None else compiled.asm["ttgir"]
    if "copy_global_to_local" not in code:
        return {}
    locations = {name: line or inner for name, line, inner in _LOCATION.findall(code)}
    loads = _LOAD.findall(code)
    copies = Counter(location for operation, location in loads if operation != "tt.load")
    stages: dict[int, int] = {}
    for operation, location in loads:
        depth, line = 1 if operation == "tt.load" else copies[location], location
        while line in locations:
            line = locations[line]
        if line.isdigit():  # loads that share a line, or a helper function, are no deeper for it
            stages[int(line)] = min(stages.get(int(line), MOST_STAGES), depth)
    return stages
