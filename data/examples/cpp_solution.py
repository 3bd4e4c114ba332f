import torch.nn as nn
from torch.utils.cpp_extension import load_inline

cpp = """
torch::Tensor add_relu(torch::Tensor a, torch::Tensor b) {
    auto result = torch::empty_like(a);
    const float* x = a.data_ptr<float>();
    const float* y = b.data_ptr<float>();
    float* out = result.data_ptr<float>();
    for (int64_t i = 0, n = a.numel(); i < n; ++i) {
        out[i] = std::max(x[i] + y[i], 0.0f);
    }
    return result;
}
"""
extension = load_inline("add_relu", cpp, functions=["add_relu"], extra_cflags=["-O3", "-march=native"])


class ModelNew(nn.Module):
    def forward(self, a, b):
        return extension.add_relu(a.contiguous(), b.contiguous())
