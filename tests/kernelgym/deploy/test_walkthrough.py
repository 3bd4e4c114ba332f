"""From a model to a faster model, through the commands, with the real grader and the examples' real kernels."""

import runpy
import threading
from contextlib import contextmanager

import pytest
import torch

import kernelgym
from tests.support.helpers import ROOT
from tests.support.helpers import kernelgym as command

EXAMPLES = ROOT / "examples"


@contextmanager
def scripted(kernels):
    with runpy.run_path(str(EXAMPLES / "scripted_endpoint.py"))["server"](EXAMPLES / "kernels" / kernels, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"policy.api.url=http://127.0.0.1:{server.server_port}/v1"
        yield [endpoint, "policy.model=scripted", "pool.kind=local", "pool.workers=1", "search.repairs=0"]
        server.shutdown()


def succeeds(*arguments, cwd):
    done = command(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "device", [pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_llama_trains_in_bfloat16_with_three_kernels(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=99, rms_norm_eps=1e-5)
    config.save_pretrained(tmp_path / "llama")
    settings = "grader.backward=true", "grader.dtype=bf16", "grader.shapes.batch=2", "grader.shapes.seq_len=12"
    succeeds("capture", "llama", "--out", "out", *settings, f"grader.device={device}", cwd=tmp_path)
    with scripted("llama") as policy:
        tasks = "out:name=LlamaRMSNorm,LlamaMLP,apply_rotary_pos_emb"
        said = succeeds("optimize", tasks, *policy, "search.attempts=3", f"grader.device={device}", cwd=tmp_path)
    verified = command("verify", "llama", "out", f"grader.device={device}", cwd=tmp_path).stdout
    assert "the outputs and all 21 gradients match" in verified and "with it, " not in verified
    if device == "cuda":  # where a kernel may well not help at this size
        return
    assert (said.count("Wrote out/kernels/"), verified.count(": kept."), "by an estimate" in verified) == (3, 3, True)
    model = transformers.LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    with kernelgym.apply(model, tmp_path / "out", interpret=True) as applied:
        ids = torch.randint(99, (2, 12))
        eager = model(ids, use_cache=False).logits
        assert (applied.calls, applied.fallbacks) == ({"LlamaRMSNorm": 5, "apply_rotary_pos_emb": 2, "LlamaMLP": 2}, {})
        logits = torch.compile(model, fullgraph=True, backend="aot_eager")(ids, use_cache=False).logits
        logits.float().square().sum().backward()
    assert torch.equal(logits, eager) and all(weight.grad.any() for weight in model.parameters())


@pytest.mark.extensions
def test_a_cpp_kernel_is_measured_in_the_whole_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    (tmp_path / "mixer.py").write_text((EXAMPLES / "mixer.py").read_text())
    assert "measured on cpu" in succeeds("capture", "mixer:build", "--out", "out", "grader.backend=cpp", cwd=tmp_path)
    with scripted("mixer") as policy:
        succeeds("optimize", "out/squared_relu_gate.py", *policy, "search.attempts=1", cwd=tmp_path)
    assert "// with no branch\n" in (tmp_path / "out" / "kernels" / "squared_relu_gate.py").read_text()
    verified = command("verify", "mixer:build", "out", cwd=tmp_path).stdout
    assert "the outputs match" in verified and "95% interval" in verified
