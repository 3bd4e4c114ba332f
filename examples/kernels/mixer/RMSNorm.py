import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

cpp = """
torch::Tensor rms_norm(torch::Tensor input, torch::Tensor weight) {
    auto result = torch::empty_like(input);
    const int64_t width = weight.numel(), rows = input.numel() / width;
    const float* __restrict__ w = weight.data_ptr<float>();
    const float* __restrict__ x = input.data_ptr<float>();
    float* __restrict__ y = result.data_ptr<float>();
    for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
        // Eight sums at once, so that the compiler may use vector instructions.
        float sums[8] = {}, total = 0;
        int64_t i = 0;
        for (; i + 8 <= width; i += 8)
            for (int lane = 0; lane < 8; ++lane) sums[lane] += x[i + lane] * x[i + lane];
        for (; i < width; ++i) total += x[i] * x[i];
        for (float sum : sums) total += sum;
        const float scale = 1 / std::sqrt(total / width + 1e-6f);
        for (i = 0; i < width; ++i) y[i] = x[i] * scale * w[i];
    }
    return result;
}
"""
extension = load_inline("rms_norm", cpp, functions=["rms_norm"], extra_cflags=["-O3", "-march=native"])


class ModelNew(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return extension.rms_norm(x, self.weight)
