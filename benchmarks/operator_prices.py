"""Sweep PyTorch's own operator samples (OpInfo) for work that the tracer prices too low, or not at all.

    pip install expecttest && python -m benchmarks.operator_prices

Each sample is traced as it is, under `inference_mode`, in place, with `out=`, and through its decompositions. No form
may do fewer FLOPs of matrix products than another without being marked as unpriced.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch._decomp import decomposition_table

from kernelgym.runner.dispatch import OperatorWatch, tree_map_only
from kernelgym.runner.tracer import Tracer
from rewards.evidence import Op, OpKind

SAMPLES = 6  # of each operator
Call = Callable[..., Any]


def operators_of(call: Call) -> tuple[Op, ...]:
    with torch.no_grad():
        return Tracer(tf32=False).trace(call, [])[1].of(OpKind.TORCH)


def prices(ops: tuple[Op, ...]) -> list[tuple[str, int, int]]:
    return [(op.name, op.bytes, op.flops + op.tensor_flops) for op in ops]


def product_flops(ops: tuple[Op, ...]) -> int:
    return sum(op.product_flops for op in ops)


def decomposed(call: Call) -> Any:
    def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = decomposition_table[func](*args, **kwargs) if func in decomposition_table else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    with OperatorWatch(run):
        return call()


def other_forms(info: Any, sample: Any, call: Call) -> Iterator[tuple[str, Call]]:
    yield "decomposed", partial(decomposed, call)
    if info.inplace_variant and not sample.broadcasts_input:
        first = tree_map_only(torch.Tensor, torch.clone, sample.input)
        yield "in place", partial(info.inplace_variant, first, *sample.args, **sample.kwargs)
    if info.supports_out:
        yield "out=", partial(call, out=tree_map_only(torch.Tensor, torch.clone, call()))


def faults(info: Any, sample: Any, unpriced: set[str]) -> Iterator[str]:
    call = partial(info.op, sample.input, *sample.args, **sample.kwargs)
    try:
        call()
    except (RuntimeError, AssertionError):  # this build of PyTorch lacks it
        return
    forms = {"plain": operators_of(call)}
    with torch.inference_mode():
        if prices(operators_of(call)) != prices(forms["plain"]):
            yield "it differs under inference_mode"
    # Each form is built twice, since one that works in place changes its input.
    for (name, trial), (_, form) in zip(*(other_forms(info, sample, call) for _ in range(2)), strict=True):
        try:
            trial()
        except Exception:  # noqa: BLE001 - not every operator has every form
            continue
        forms[name] = operators_of(form)
    most = max(map(product_flops, forms.values()))
    for name, ops in forms.items():
        unpriced.update(op.name for op in ops if not op.priced)
        if all(op.priced for op in ops) and sum(max(op.flops, op.product_flops) for op in ops) < most:
            yield f"the {name} form is cheaper than another"


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    found, unpriced, count = defaultdict[str, set[str]](set), set[str](), 0
    infos = [info for info in op_db if torch.float32 in info.supported_dtypes("cpu")]
    for info in infos:
        for sample in islice(info.sample_inputs("cpu", torch.float32), SAMPLES):
            count += 1
            for fault in faults(info, sample, unpriced):
                found[info.full_name].add(fault)
    print(f"{count} samples of {len(infos)} operators. Unpriced: {', '.join(sorted(unpriced))}")
    for name, problems in found.items():
        print(f"{name}: {'; '.join(sorted(problems))}")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
