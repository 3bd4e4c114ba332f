"""Writes the class that makes a solution's function a solution to a task. It needs nothing but torch."""

import ast
import re

from kernelgym.tasks.problems import expressions
from kernelgym.tasks.problems.signature import Signature, Tensor

# SOL-ExecBench's harness zeroes the outputs off the clock. Here that is work, so it is done only for code that adds.
_ACCUMULATES = re.compile(r"atomic|\.(index_add|scatter\w*|index_put|index_copy|add\w*)_\(", re.IGNORECASE)
_TEMPLATE = """

import torch as _torch


class {name}(_torch.nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.axes = axes

    def forward(self, *inputs):
        {body}
"""


def adapter(signature: Signature, name: str, function: str, passes_outputs: bool, code: str) -> str:
    """The source of the class `name`, whose `forward` calls `function`. `code` is the solution's own."""
    function = f"globals()[{function!r}]" if function in ("self", "inputs", "outputs") else function
    if passes_outputs:
        make = "zeros" if _ACCUMULATES.search(code) else "empty"
        outputs = ", ".join(_allocation(signature, tensor, make) for tensor in signature.outputs.values())
        body = [f"outputs = [{outputs}]", f"{function}(*inputs, *outputs)"]
    else:
        ordered = f"[outputs[name] for name in {list(signature.outputs)!r}]"
        body = [f"outputs = {function}(*inputs)", f"outputs = {ordered} if type(outputs) is dict else outputs"]
        body += ["outputs = list(outputs) if type(outputs) in (tuple, list) else [outputs]"]
        for at, tensor in enumerate(signature.outputs.values()):
            if not tensor.shape:
                number = f"_torch.tensor(outputs[{at}], dtype={_dtype(signature, tensor)})"
                body += [f"if type(outputs[{at}]) in (bool, int, float): outputs[{at}] = {number}"]
    body += ["return outputs[0] if len(outputs) == 1 else tuple(outputs)"]
    return _TEMPLATE.format(name=name, body="\n        ".join(body))


def takes_outputs(signature: Signature, tree: ast.Module, function: str) -> bool:
    """Whether a function's parameters go on past the inputs, to the outputs."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == function]
    if not found:
        return False
    arguments = min(reversed(found), key=lambda node: node.col_offset).args
    required = len(arguments.posonlyargs) + len(arguments.args) - len(arguments.defaults)
    return required > len(signature.inputs)


def _allocation(signature: Signature, tensor: Tensor, make: str) -> str:
    sizes = {axis: f"self.axes[{at}]" for at, axis in enumerate(signature.arguments)}
    for axis, (place, dimension) in signature.readable.items():
        sizes[axis] = f"inputs[{place}]" + ("" if dimension is None else f".shape[{dimension}]")
    for axis, expression in signature.expr.items():
        if axis not in sizes and expressions.names_in(expression) <= sizes.keys():
            sizes[axis] = f"int({expressions.substituted(expression, sizes)})"
    shape = ", ".join(sizes.get(axis, axis) for axis in tensor.axes)
    tensors = [f"inputs[{at}].device" for at, other in enumerate(signature.inputs.values()) if other.shape]
    device = tensors[0] if tensors else "'cuda' if _torch.cuda.is_available() else 'cpu'"
    return f"_torch.{make}([{shape}], dtype={_dtype(signature, tensor)}, device={device})"


def _dtype(signature: Signature, tensor: Tensor) -> str:
    return f"_torch.{'float4_e2m1fn_x2' if tensor.dtype == 'float4_e2m1' else tensor.dtype}"
