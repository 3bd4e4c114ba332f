"""Traces a solution as a runner with a GPU does, on CPU tensors: `python -m ...launches BACKEND FILE...`.

The real library compiles each kernel and prepares each call. Only the last step, which needs a driver, is replaced: it
computes `relu(a + b)` with NumPy, which no tracer sees. This prints a line of JSON for each file.
"""

import ctypes
import json
import os
import pkgutil
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from kernelgym.backends.base import Launching, Mode
from kernelgym.backends.registry import BACKENDS
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.runner.guards import Guards
from kernelgym.runner.session import scratch_variables
from kernelgym.runner.tracer import Tracer
from rewards.flow import lineage

SHAPE = (48, 100)


def add_relu(*addresses):
    a, b, out = (np.ctypeslib.as_array((ctypes.c_float * int(np.prod(SHAPE))).from_address(at)) for at in addresses)
    out[:] = np.maximum(a + b, 0)


def replace_tilelang_driver():
    from tilelang.jit.adapter import TVMFFIKernelAdapter

    def executable(*tensors):
        add_relu(*(tensor.data_ptr() for tensor in tensors))

    executable.jit = lambda: None
    TVMFFIKernelAdapter._make_executable = lambda _: executable


def replace_cute_driver():
    from cutlass.base_dsl.jit_executor import JitExecutor
    from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction

    CudaDialectJitCompiledFunction._load_cuda_library = lambda _: []
    JitExecutor.run_compiled_program = lambda _, raw: add_relu(*(ctypes.c_void_p.from_address(p).value for p in raw))
    torch.cuda.is_initialized = lambda: True  # so that `from_dlpack` exports the tensors' real addresses


def main(name, *files):
    folder, device = Path.cwd(), Sim(gpu_spec("h100"))
    os.environ.update(scratch_variables(folder))
    backend = pkgutil.resolve_name(BACKENDS[name].implementation)()
    device.adopt()
    tracer = Tracer(tf32=False, guards=Guards(device.place))
    tracer.own_folder, tracer.on_device = folder, device.active
    {"tilelang": replace_tilelang_driver, "cute": replace_cute_driver}[name]()
    backend.install(Mode(Launching.NATIVE), device.gpu, tracer, nullcontext)
    inputs = [torch.randn(SHAPE), torch.randn(SHAPE)]
    for file in files:
        backend._kernels.clear()
        model, right = runpy.run_path(file)["ModelNew"](), []
        for tracer.knocked_out in (True, False):
            output, trace = tracer.trace(lambda model=model: model(*inputs), inputs)
            right.append(torch.equal(output, torch.relu(inputs[0] + inputs[1])))
        line = lineage(trace)
        makers = [op.kind.name for op in line.ops if op.kind.name in ("KERNEL", "TORCH", "UNTRACED")]
        facts = {"launches": len(trace.launches), "made_by": makers, "uses_inputs": line.uses_inputs}
        facts["own_build"] = bool(backend.binary().kernels)
        print(json.dumps(facts | {"right": right[1], "right_without_kernels": right[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
