"""`kernelgym capture`, on models of our own and on transformers' real ones."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import families
from kernelgym import UserError, load_tasks
from kernelgym.capture.tensors import Seen, input_source
from kernelgym.deploy.runtime.signature import Input
from kernelgym.tasks.workloads import workloads_of
from rewards.verdict import Status
from tests.support.cli import run_in_process
from tests.support.models import captured

SIZES = "grader.shapes.batch=[1,4]", "grader.shapes.length=[8,32]"
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY = {
    "llama": ("LlamaConfig", TEXT | {"vocab_size": 99, "num_key_value_heads": 1}),
    "qwen-moe": (
        "Qwen3MoeConfig",
        TEXT
        | {
            "vocab_size": 99,
            "num_key_value_heads": 1,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "bert": ("BertConfig", TEXT | {"vocab_size": 99}),
    "vit": ("ViTConfig", TEXT | {"image_size": 32, "patch_size": 8}),
    "resnet": ("ResNetConfig", {"embedding_size": 8, "hidden_sizes": [32], "depths": [2]}),
}


def inputs_of(folder, name):
    exec((folder / f"{name}.py").read_text(), names := {})
    return names["get_inputs"]()


def test_modules_and_functions_become_tasks_with_their_real_code_and_tensors(tmp_path, configured):
    capture = captured(tmp_path, "tests.support.models:net", *SIZES, "grader.backward=true", "grader.dtype=bf16")
    assert {part.name: part.calls for part in capture.parts} == {"Norm": 2, "Mlp": 2, "mix": 2}
    assert 0.8 < sum(part.share for part in capture.parts) < 1  # the residual additions are in no task
    assert "# The mean of the squares." in (tmp_path / "Norm.py").read_text()
    x, table = inputs_of(tmp_path, "mix")
    assert (x.dtype, x.shape, x.stride(0), x.requires_grad, table.requires_grad) == (
        torch.bfloat16,
        (8, 1, 32),
        32,
        True,
        False,
    )
    assert 0 <= table.min() < table.max() <= 1
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "Norm.py").write_text("pass")
    tasks = {task.name: task for task in load_tasks(tmp_path)}
    sizes = [(one.axes["batch"], one.axes["length"]) for one in workloads_of(tasks["mix"])]
    assert (len(tasks), sorted(sizes)) == (3, [(1, 8), (1, 32), (3, 21), (4, 8), (4, 32)])
    assert configured(backward=True, same_weights=True).grade(tasks["mix"], "").status is Status.NO_CODE


def test_the_backward_pass_is_charged_to_the_part_that_it_belongs_to(tmp_path):
    """At this size each operator costs one launch. Forward, the norm has 6 operators and the MLP 3."""
    forward, both = (
        {
            part.name: part.share
            for part in captured(tmp_path / flag, "tests.support.models:net", f"grader.backward={flag}").parts
        }
        for flag in ("false", "true")
    )
    assert forward["Norm"] / forward["Mlp"] == pytest.approx(2, rel=0.1)
    assert sum(both.values()) > 0.85 and both["Mlp"] > forward["Mlp"]


def test_what_cannot_stand_alone_is_skipped_with_the_reason_and_its_insides_are_tried(tmp_path):
    done = run_in_process("capture", "tests.support.models:awkward", "--out", tmp_path / "out", "grader.device=sim")
    for reason in (
        "Registered, which cannot stand alone: it uses REGISTRY",
        "keeps state between calls",
        "writes to its input",
    ):
        assert reason in done.stdout
    names = {task.name for task in load_tasks(tmp_path / "out")}
    assert {"Linear_inner", "Norm", "Mlp", "MultiheadAttention_self_attn"} <= names
    assert "Model gains at most" in done.stdout and "estimates for h100" in done.stdout


def test_meta_tensors_give_the_same_parts(tmp_path):
    real, meta = (
        captured(tmp_path / str(meta), "tests.support.models:net", *SIZES, meta=meta) for meta in (False, True)
    )
    assert [(p.name, p.share, p.signature) for p in real.parts] == [(p.name, p.share, p.signature) for p in meta.parts]


def test_a_model_too_large_to_load_goes_on_meta_tensors(tmp_path, caplog):
    widths = {"hidden_size": 65536, "intermediate_size": 2**22, "num_attention_heads": 512, "num_hidden_layers": 2}
    transformers.LlamaConfig(**widths).save_pretrained(tmp_path / "huge")
    capture = captured(tmp_path / "out", tmp_path / "huge", "grader.shapes.batch=1", "grader.shapes.seq_len=512")
    assert (capture.parts[0].name, "meta tensors" in caplog.text) == ("LlamaMLP", True)


def tiny(family):
    kind, fields = TINY[family]
    sizes = ["grader.shapes.image_size=32"] if family in ("vit", "resnet") else ["grader.shapes.seq_len=16"]
    return getattr(transformers, kind)(**fields), [*sizes, "grader.shapes.batch=2", "grader.device=sim"]


@pytest.mark.parametrize("family", TINY)
def test_five_families_are_covered(tmp_path, family):
    config, overrides = tiny(family)
    config.save_pretrained(tmp_path / "model")
    capture = captured(tmp_path / "out", tmp_path / "model", *overrides)
    assert 0.7 < sum(part.share for part in capture.parts) <= 1 + 5e-5 * len(capture.parts)  # each is rounded
    assert all("transformers" not in task.source for task in load_tasks(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen-moe", "resnet"])
def test_their_tasks_are_usable(family):
    share, _, unusable = families.coverage(*tiny(family))
    assert (share > 0.7, unusable) == (True, {})


@settings(max_examples=100)
@given(st.permutations(range(3)), st.tuples(*[st.integers(1, 4)] * 3), st.tuples(*[st.sampled_from("fcsb")] * 3))
def test_a_written_input_has_the_strides_that_were_seen(order, shape, kinds):
    """Each dimension is full, cut short, strided or broadcast, and the dimensions are in any order."""
    cuts = {
        "f": lambda n: (n, slice(None)),
        "c": lambda n: (n + 2, slice(n)),
        "s": lambda n: (2 * n, slice(None, None, 2)),
    }
    stored, index = zip(
        *(cuts.get(kind, lambda _: (1, slice(None)))(n) for kind, n in zip(kinds, shape, strict=True)), strict=True
    )
    tensor = torch.randn(stored)[index].expand(shape).permute(order)
    seen = Seen.of(tensor)
    spec = Input("x", seen.dtype, seen.shape, *seen.layout, False)
    made = eval(input_source(spec, list(map(str, seen.shape)), seen.values, None), {"torch": torch})
    assert made.shape == tensor.shape and spec.has_strides(tensor.shape, tensor.stride())
    assert all(n == 1 or a == b for n, a, b in zip(made.shape, made.stride(), tensor.stride(), strict=True))


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("tests.support.models:net", "grader.shapes.width=3", "unexpected keyword argument 'width'"),
        ("tests.support.models:Net", "seed=0", "must return a model and its inputs"),
        ("./no/such/folder", "seed=0", "Cannot load ./no/such/folder"),
    ],
)
def test_bad_models_are_named(tmp_path, model, override, message):
    with pytest.raises(UserError, match=message):
        captured(tmp_path, model, override)


def test_a_folder_with_files_is_never_overwritten(tmp_path):
    (tmp_path / "mine.py").touch()
    assert "never overwritten" in run_in_process("capture", "tests.support.models:net", "--out", tmp_path).stderr


@pytest.mark.gpu
def test_on_a_gpu_the_shares_are_measured(tmp_path):
    capture = captured(tmp_path, "tests.support.models:net", "grader.device=cuda", "grader.backward=true")
    assert (capture.timing_source, {part.name for part in capture.parts}) == ("measured", {"Norm", "Mlp", "mix"})
