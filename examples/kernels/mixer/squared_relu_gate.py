from torch import nn
from torch.utils.cpp_extension import load_inline

cpp = """
torch::Tensor gate(torch::Tensor input) {
    const int64_t rows = input.size(0), width = input.size(1) / 2;
    auto result = torch::empty({rows, width}, input.options());
    const float* __restrict__ x = input.data_ptr<float>();
    float* __restrict__ y = result.data_ptr<float>();
    for (int64_t row = 0; row < rows; ++row, x += 2 * width, y += width) {
        for (int64_t i = 0; i < width; ++i) {
            const float positive = 0.5f * (x[i] + std::fabs(x[i]));  // with no branch
            y[i] = positive * positive * x[width + i];
        }
    }
    return result;
}
"""
extension = load_inline("gate", cpp, functions=["gate"], extra_cflags=["-O3", "-march=native"])


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.gate(x)
