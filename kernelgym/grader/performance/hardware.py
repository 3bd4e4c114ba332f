"""How near a solution comes to the device's limits."""

from collections.abc import Sequence

from kernelgym.devices.estimate import fitted
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import least_traffic
from rewards.evidence import Op, OpKind, Trace
from rewards.verdict import Hardware, KernelResources

LEAST_HEADROOM = 0.05  # of the baseline's time. A cache may bring a baseline under the roofline
CLOCK_MARGIN = 2  # a processor may run well above the clock rate that its nominal FLOP rate assumes


def write_floor_ms(output_bytes: int, gpu: Gpu) -> float:
    """The least time in which the device can write outputs of this size, with its cache's help."""
    return max(output_bytes - gpu.l2_mb * 2**20, 0) / gpu.bandwidth_gb_s / 1e6


def floor_ms(solution: Trace, output_bytes: int, gpu: Gpu) -> float:
    """The least time for what a solution is known to do: to write its outputs, and to run PyTorch's matrix products."""
    products = [op for op in solution.of(OpKind.TORCH) if op.product_flops and op.category == "matmul"]
    arithmetic = sum(_compute_ms(op.flops, op.tensor_flops, gpu) for op in products) / CLOCK_MARGIN
    return max(write_floor_ms(output_bytes, gpu), arithmetic)


def roofline_score(reference: Trace, baseline_ms: float, ms: float, gpu: Gpu) -> float:
    """SOL-ExecBench's score: 0.5 at the baseline's time, and 1 at the least that the task's bytes and products take."""
    products = [op for op in reference.ops if op.product_flops]
    arithmetic = _compute_ms(0, sum(op.flops + op.tensor_flops for op in products), gpu)
    least = max(least_traffic(reference) / gpu.bandwidth_gb_s / 1e6, arithmetic)
    least = min(least, (1 - LEAST_HEADROOM) * baseline_ms)
    return 1 / (1 + max(ms - least, 0) / (baseline_ms - least)) if baseline_ms else 0.0


def bound_of(reference: Trace, gpu: Gpu) -> tuple[float, str]:
    """The time of one perfectly fused kernel for a task, and what limits it: memory, compute or the launch."""
    memory_ms = least_traffic(reference) / gpu.bandwidth_gb_s / 1e6
    compute_ms = _compute_ms(sum(op.flops for op in reference.ops), sum(op.tensor_flops for op in reference.ops), gpu)
    return max((memory_ms, "memory"), (compute_ms, "compute"), (fitted().host_ms, "launch"))


def achieved(reference: Trace, solution: Trace, ms: float, gpu: Gpu, kernels: Sequence[KernelResources]) -> Hardware:
    """The bandwidth and FLOP rate that a solution reaches, and which limit of the device applies to the task.

    The work is that of the ideally fused reference, so that waste earns nothing, or the solution's if that is less.
    A rate that is still above its limit means that the kernels skipped work which was not counted, and is cut to it.
    """
    needed = least_traffic(reference)
    bandwidth = min(min(needed, sum(op.bytes for op in solution.ops)) / ms / 1e6, gpu.bandwidth_gb_s)
    flops, compute_ms = _arithmetic(reference, solution, ms, gpu)
    return Hardware(
        bound=bound_of(reference, gpu)[1],
        bandwidth_gb_s=bandwidth,
        bandwidth_share=bandwidth / gpu.bandwidth_gb_s,
        tflops=flops / max(ms, compute_ms) / 1e9,
        compute_share=min(compute_ms / ms, 1.0),
        kernels=tuple(kernels),
    )


def _arithmetic(reference: Trace, solution: Trace, ms: float, gpu: Gpu) -> tuple[float, float]:
    """The useful FLOPs, and the least time for them on the cores that the solution uses."""
    products = [op for op in reference.ops if op.product_flops]
    scalar = sum(op.flops for op in reference.ops if not op.product_flops)
    ordinary, tensor = sum(op.flops for op in products), sum(op.tensor_flops for op in products)
    real = ordinary + sum(op.tensor_flops * _per_tf32_flop(op) for op in products)
    share = 1.0
    if all(op.launch for op in solution.of(OpKind.KERNEL)):  # the solution's arithmetic was counted
        rate = max(map(_per_tf32_flop, products), default=1)
        on_tensor_cores = rate * sum(op.tensor_flops for op in solution.ops)
        done = on_tensor_cores + sum(op.flops for op in solution.ops)
        share = min(done / real, 1.0) if real else 1.0
        uses_tensor_cores = on_tensor_cores > done / 2
    else:
        uses_tensor_cores = _compute_ms(ordinary, tensor, gpu) > ms
    if uses_tensor_cores:
        ordinary, tensor = 0, ordinary + tensor
    return scalar + share * real, _compute_ms(scalar + share * ordinary, share * tensor, gpu)


def _per_tf32_flop(op: Op) -> int:
    """How many FLOPs in an operator's own type the tensor cores do in the time of one in TF32."""
    return {16: 2, 8: 4, 0: 4}.get(op.matmul_bits, 1)  # integers have no bits on record, and tensor cores take int8


def _compute_ms(flops: float, tensor_flops: float, gpu: Gpu) -> float:
    return (flops / gpu.fp32_tflops + tensor_flops / gpu.tf32_tflops) / 1e9
