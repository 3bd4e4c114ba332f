"""How near a solution comes to the device's limits."""

from collections.abc import Sequence

from kernelgym.devices.estimate import LAUNCH_MS
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import fused
from rewards.evidence import Trace
from rewards.verdict import Hardware, KernelResources


def write_floor_ms(output_bytes: int, gpu: Gpu) -> float:
    """The least time in which the device can write outputs of this size, with its cache's help."""
    return max(output_bytes - gpu.l2_mb * 2**20, 0) / gpu.bandwidth_gb_s / 1e6


def achieved(reference: Trace, ms: float, gpu: Gpu, kernels: Sequence[KernelResources]) -> Hardware:
    """The bandwidth and FLOP rate that a solution reaches, and which limit of the device applies.

    The work is that of the ideally fused reference, and not the solution's, so that wasted traffic earns nothing.
    """
    ops = list(fused(reference))
    traffic, flops, tensor_flops = (sum(getattr(op, n) for op in ops) for n in ("bytes", "flops", "tensor_flops"))
    memory_ms = traffic / gpu.bandwidth_gb_s / 1e6
    compute_ms = (flops / gpu.fp32_tflops + tensor_flops / gpu.tf32_tflops) / 1e9
    bound = max((memory_ms, "memory"), (compute_ms, "compute"), (LAUNCH_MS, "launch"))[1]
    return Hardware(
        bound=bound,
        bandwidth_gb_s=traffic / ms / 1e6,
        bandwidth_share=memory_ms / ms,
        tflops=(flops + tensor_flops) / ms / 1e9,
        compute_share=compute_ms / ms,
        kernels=tuple(kernels),
    )
