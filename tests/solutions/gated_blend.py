import torch
import torch.nn as nn
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def gated_blend_kernel(gate_ptr, state_ptr, candidate_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    gate = tl.load(gate_ptr + offsets, mask=mask).to(tl.float32)
    state = tl.load(state_ptr + offsets, mask=mask).to(tl.float32)
    candidate = tl.load(candidate_ptr + offsets, mask=mask).to(tl.float32)
    z = tl.sigmoid(gate)
    tl.store(out_ptr + offsets, z * state + (1.0 - z) * libdevice.tanh(candidate), mask=mask)


class ModelNew(nn.Module):
    def forward(self, gate, state, candidate):
        gate, state, candidate = gate.contiguous(), state.contiguous(), candidate.contiguous()
        out = torch.empty_like(gate)
        n = gate.numel()
        gated_blend_kernel[(triton.cdiv(n, 2048),)](gate, state, candidate, out, n, BLOCK=2048)
        return out
