import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from trainers import hf
from trainers.learner import weights

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", EXPERTS), ("gpt_neox", {})]
)
def test_a_model_is_saved_file_by_file_as_transformers_would_save_it(tmp_path, monkeypatch, kind, more):
    monkeypatch.setattr(weights, "FILE_BYTES", 12_000)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **more)).save_pretrained(tmp_path / "theirs")
    weights.save_model(model := hf.load_model(str(tmp_path / "theirs")), tmp_path / "ours")
    files = list(tmp_path.glob("ours/*.safetensors"))
    stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 2
    torch.testing.assert_close(stored, load_file(tmp_path / "theirs" / "model.safetensors"))
    torch.testing.assert_close(hf.load_model(str(tmp_path / "ours")).state_dict(), model.state_dict())
    assert json.loads((tmp_path / "ours/config.json").read_text()) == json.loads(
        (tmp_path / "theirs/config.json").read_text()
    )
    announced, sent = (
        [
            (name, one.shape, one.dtype)
            for layer in weights.each_layer(model, torch.bfloat16, shapes_only=only)
            for name, one in layer.items()
        ]
        for only in (True, False)
    )
    assert announced == sent
