import torch.nn as nn
from torch.utils.cpp_extension import load_inline

cuda = """
__global__ void add_relu_kernel(const float* a, const float* b, float* out, int64_t n) {
    int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (i < n) out[i] = fmaxf(a[i] + b[i], 0.0f);
}

torch::Tensor add_relu(torch::Tensor a, torch::Tensor b) {
    auto out = torch::empty_like(a);
    int64_t n = a.numel();
    add_relu_kernel<<<(n + 255) / 256, 256>>>(a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), n);
    return out;
}
"""
cpp = "torch::Tensor add_relu(torch::Tensor a, torch::Tensor b);"
extension = load_inline("add_relu", cpp_sources=cpp, cuda_sources=cuda, functions=["add_relu"])


class ModelNew(nn.Module):
    def forward(self, a, b):
        return extension.add_relu(a.contiguous(), b.contiguous())
