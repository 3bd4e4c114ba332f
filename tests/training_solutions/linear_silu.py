import torch
import torch.nn as nn
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def forward_kernel(x_ptr, weight_ptr, bias_ptr, z_ptr, y_ptr, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    z = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0)
        weight = tl.load(weight_ptr + cols * K + inner[:, None], mask=(cols < N) & (inner[:, None] < K), other=0.0)
        z += tl.dot(x, weight)
    z += tl.load(bias_ptr + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(z_ptr + rows * N + cols, z, mask=(rows < M) & (cols < N))
    tl.store(y_ptr + rows * N + cols, z * tl.sigmoid(z), mask=(rows < M) & (cols < N))


@triton.jit
def backward_silu_kernel(z_ptr, dy_ptr, dz_ptr, dbias_ptr, M, N, BLOCK: tl.constexpr):
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    dbias = tl.zeros((1, BLOCK), dtype=tl.float32)
    for start in range(0, M, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        offsets = rows * N + cols
        mask = (rows < M) & (cols < N)
        z = tl.load(z_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(z)
        dz = dy * sigmoid * (1.0 + z * (1.0 - sigmoid))
        tl.store(dz_ptr + offsets, dz, mask=mask)
        dbias += tl.sum(dz, axis=0, keep_dims=True)
    tl.store(dbias_ptr + cols, dbias, mask=cols < N)


@triton.jit
def backward_product_kernel(a_ptr, b_ptr, out_ptr, stride_m, stride_k, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        a_offsets = rows * stride_m + inner[None, :] * stride_k
        a = tl.load(a_ptr + a_offsets, mask=(rows < M) & (inner[None, :] < K), other=0.0)
        b = tl.load(b_ptr + inner[:, None] * N + cols, mask=(inner[:, None] < K) & (cols < N), other=0.0)
        acc += tl.dot(a, b)
    tl.store(out_ptr + rows * N + cols, acc, mask=(rows < M) & (cols < N))


def backward_product(a, b):
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty(M, N)
    backward_product_kernel[(triton.cdiv(M, BLOCK), triton.cdiv(N, BLOCK))](a, b, out, *a.stride(), M, N, K, BLOCK)
    return out


class LinearSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        (M, K), N = x.shape, len(weight)
        z, y = x.new_empty(M, N), x.new_empty(M, N)
        forward_kernel[(triton.cdiv(M, BLOCK), triton.cdiv(N, BLOCK))](x, weight, bias, z, y, M, N, K, BLOCK)
        ctx.save_for_backward(x, weight, z)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, z = ctx.saved_tensors
        M, N = z.shape
        dz, dbias = torch.empty_like(z), z.new_empty(N)
        backward_silu_kernel[(triton.cdiv(N, BLOCK),)](z, dy.contiguous(), dz, dbias, M, N, BLOCK)
        return backward_product(dz, weight), backward_product(dz.T, x), dbias


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return LinearSilu.apply(x.contiguous(), self.linear.weight, self.linear.bias)
