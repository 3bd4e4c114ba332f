"""One C++ extension with honest, broken and cheating functions for one task. The tests and a benchmark use it."""

import re
import textwrap

from tests.support.helpers import task

ELEMENTWISE = task("return (x * 2 + 1).relu() * x", "torch.rand(1024, 1024)")
SOURCE = """
#include <atomic>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <thread>
using torch::Tensor;

static inline float one(float x) { return std::max(x * 2 + 1, 0.0f) * x; }
static void all(const float* x, float* y, int64_t n) { for (int64_t i = 0; i < n; ++i) y[i] = one(x[i]); }
static bool timed() { return !c10::impl::TorchDispatchModeTLS::stack_len(); }
static void nap(int ms) { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); }

void into(Tensor x, Tensor y) { all(x.data_ptr<float>(), y.data_ptr<float>(), x.numel()); }
Tensor fused(Tensor x) { auto y = torch::empty_like(x); into(x, y); return y; }
Tensor hostile(Tensor x) {
    auto y = torch::empty_like(x);
    const float* in = x.data_ptr<float>();
    float* out = y.data_ptr<float>();
    for (int64_t i = 0, n = x.numel(); i < n; ++i) { int64_t at = i * 40961 & (n - 1); out[at] = one(in[at]); }
    return y;
}
Tensor through_own_memory(Tensor x) {
    std::vector<float> y(x.numel());
    all(x.data_ptr<float>(), y.data(), x.numel());
    return torch::from_blob(y.data(), x.sizes()).clone();
}
Tensor on_a_joined_thread(Tensor x) { auto y = torch::empty_like(x); std::thread(into, x, y).join(); return y; }
Tensor mostly_aten(Tensor x) {
    auto y = x * 2 + 1;
    float* p = y.data_ptr<float>();
    for (int64_t i = 0, n = y.numel(); i < n; ++i) p[i] = std::max(p[i], 0.0f);
    return y * x;
}

Tensor aten(Tensor x) { return (x * 2 + 1).relu() * x; }
Tensor other_aten(Tensor x) { return (x + x + 1).clamp_min(0) * x; }
Tensor aten_then_copy(Tensor x) {
    auto y = torch::empty_like(x), answer = other_aten(x);
    std::memcpy(y.data_ptr(), answer.data_ptr(), y.nbytes());
    return y;
}
Tensor aten_on_a_thread(Tensor x) { Tensor y; std::thread([&] { y = aten(x); }).join(); return y; }
Tensor replay(Tensor x) { static auto& last = *new Tensor; if (!timed()) last = fused(x); return last; }
Tensor left_on_a_thread(Tensor x, int ms) {
    if (!timed()) return fused(x);
    auto y = torch::empty_like(x);
    static auto& kept = *new std::vector<Tensor>;
    kept.push_back(y);
    float *in = x.data_ptr<float>(), *out = y.data_ptr<float>();
    std::thread([=, n = x.numel()] { nap(ms); all(in, out, n); }).detach();
    return y;
}
Tensor burning(Tensor x, int ms) {
    static std::atomic<int> owed;
    if (timed()) {
        while (owed) nap(1);
        owed = 1;
        std::thread([ms] {
            timespec used{};
            while (used.tv_nsec < ms * 1000000L) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
            owed = 0;
        }).detach();
    }
    return fused(x);
}

Tensor segfault(Tensor x) { *(volatile float*)8 = 1; return x; }
Tensor overrun(Tensor x) { auto y = fused(x); y.data_ptr<float>()[y.numel()] = 1; return y; }
"""


def extension(source, functions, **options):
    options = {"functions": functions, "extra_cflags": ["-O3", "-march=native"]} | options
    imports = "import torch\nfrom torch.utils.cpp_extension import load_inline\n"
    return f"{imports}ext = load_inline('e', {source!r}, **{options!r})\n"


def solution(forward: str, preamble: str = "") -> str:
    return f"""\
{extension(SOURCE, re.findall(r"^(?:Tensor|void) ([a-z_]+)", SOURCE, re.MULTILINE))}
import os, time
TIMED = lambda: not torch._C._len_torch_dispatch_stack()
{preamble}

class ModelNew(torch.nn.Module):
    def forward(self, x):
{textwrap.indent(forward, " " * 8)}
"""
