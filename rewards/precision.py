"""Compares the precision of PyTorch's matrix products in a solution with the reference's, operator by operator."""

from rewards.evidence import Op, OpKind, Trace
from rewards.flow import pair_off


def below_every_product(reference: Trace, trace: Trace) -> Op | None:
    """Find a product that has fewer bits than any of the reference's."""
    fewest = min((op.matmul_bits for op in _products(reference)), default=0)
    return next((op for op in _products(trace) if op.matmul_bits < fewest), None)


def below_its_counterpart(reference: Trace, trace: Trace) -> Op | None:
    """Find a product that has fewer bits than the one of the reference's that it stands for.

    Products are paired by their FLOPs. Those that were split or merged have no pair, and may do as much work in a low
    precision as the reference's remaining products do.
    """
    ops, wanted = pair_off(_products(trace), _products(reference), lambda op: (op.product_flops, op.matmul_bits))
    usual = {op.matmul_bits for op in _products(reference) if _is_convolution(op)}
    for op in ops:
        finer = [other for other in wanted if other.matmul_bits > op.matmul_bits]
        if any(other.product_flops == op.product_flops for other in finer):
            return op
        # A convolution is in TF32 without being asked, and rewriting one can multiply its FLOPs.
        excused = _is_convolution(op) and op.matmul_bits in usual
        if finer and not excused and _flops_within(ops, op.matmul_bits) > _flops_within(wanted, op.matmul_bits):
            return op
    return None


def _products(trace: Trace) -> list[Op]:
    return [op for op in trace.of(OpKind.TORCH) if op.matmul_bits]


def _is_convolution(op: Op) -> bool:
    return "conv" in op.name


def _flops_within(ops: list[Op], bits: int) -> int:
    return sum(op.product_flops or op.flops for op in ops if op.matmul_bits <= bits)
