"""What prompts say of the GPU, the passes and the workloads, and what they keep back."""

import re
from dataclasses import replace

import gymnasium
import pytest
import torch

from kernelgym import Task, load_tasks
from kernelgym.adapters import task_dataset
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.pool.pool import Pool
from kernelgym.tasks.rows import from_rows
from rewards.verdict import Status
from tests.kernelgym.grader.test_workloads import CAPPED, SOLUTION, SOURCE, TASK

SHIPPED = ("default", "short", "drkernel")
LISTED = Task("listed", SOURCE + "\nWORKLOADS = [{'columns': 16}, {'columns': 7919}]\n")


def prompts(name="default", **grader):
    return Prompts.under(name, GraderConfig(**{"device": "sim"} | grader), PoolConfig())


def test_the_short_prompt_of_an_ordinary_task_is_what_the_quickstart_learnt():
    (task,) = load_tasks("chains/relu_sin")
    expected = f"Write ModelNew, a faster Model, with Triton.\n```python\n{task.source.strip()}\n```"
    assert prompts("short", dtype="bf16", gpu="a100").for_task(task) == Prompts("short").for_task(task) == expected
    first = prompts("short", backward=True, training_mode=True).for_task(LISTED).splitlines()[0]
    assert first.endswith("with Triton. Backward too. Training mode. columns=16,7919.")


def test_the_default_prompt_says_what_is_graded():
    plain = prompts(gpu="a100").for_task(TASK)
    assert "one A100 GPU in eval mode" in plain and "float32" in plain and "backward" not in plain
    asked = prompts(backward=True, training_mode=True, dtype="bf16", shapes={"rows": [2, 9]}).for_task(LISTED)
    wanted = "training mode", "cast to bf16", "autograd.Function", "Parameters change", "Do not overwrite", "- rows=9"
    assert [words for words in wanted if words not in asked] == []
    assert "WORKLOADS" not in asked and "7919" not in asked
    assert "Do not overwrite" not in prompts(backward=True, skip_checks=["changed_inputs"]).for_task(TASK)
    assert "for its forward pass alone" in prompts(backward=True, backend="cuda").for_task(TASK)


@pytest.mark.parametrize(
    ("cards", "grader", "pool", "words"),
    [
        ([], {}, {}, "one H100 GPU"),
        (["NVIDIA H200"] * 2, {}, {}, "one NVIDIA H200 GPU"),
        (["NVIDIA H200", "NVIDIA L4"], {}, {}, "a GPU"),
        (["NVIDIA H200", "NVIDIA L4"], {}, {"gpus": [1]}, "one NVIDIA L4 GPU"),
        (["NVIDIA H200", "NVIDIA L4"], {}, {"gpu_model": "l4"}, "one NVIDIA L4 GPU"),
        (["NVIDIA H200"], {"device": "sim"}, {}, "one H100 GPU"),
        (["NVIDIA H200"], {}, {"url": "http://127.0.0.1:1"}, "a GPU"),
        (["NVIDIA H200"], {"backend": "cpp"}, {}, "one CPU core"),
    ],
)
def test_a_gpu_is_named_only_if_it_is_the_one_that_grades(monkeypatch, cards, grader, pool, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_name", cards.__getitem__)
    assert f"runs on {words} in" in Prompts.under("default", GraderConfig(**grader), PoolConfig(**pool)).for_task(TASK)


@pytest.mark.gpu
def test_the_real_card_is_named():
    text = Prompts.under("default", GraderConfig(), PoolConfig(gpus=[0])).for_task(TASK)
    assert torch.cuda.get_device_name(0) in text


@pytest.mark.parametrize("dtype", [None, pytest.param("bf16", marks=pytest.mark.slow)])
def test_the_worked_backward_example_is_correct(configured, dtype):
    source, solution, _ = re.findall(r"```python\n(.*?)```", prompts(backward=True).for_task(TASK), re.DOTALL)
    verdict = configured(backward=True, dtype=dtype).grade(Task("example", source), solution)
    assert (verdict.status, verdict.coverage) == (Status.CORRECT, 1), verdict.feedback


def test_no_message_names_a_hidden_workload(configured, tmp_path):
    (tmp_path / "task.j2").write_text("{{ task }} {{ workloads }} {{ sizes }}")
    (tmp_path / "feedback.j2").write_text("{{ verdict.to_dict() }}")
    grader = configured(hidden_workloads=1)
    broken = Task("broken", LISTED.source.replace("columns != 13", "columns < 99"))
    verdicts = [grader.grade(*pair) for pair in ((LISTED, SOLUTION), (LISTED, CAPPED), (broken, SOLUTION))]
    assert [verdict.status for verdict in verdicts] == ["correct", "incorrect", "task_error"]
    own = replace(LISTED, prompt=(("user", f"Speed this up:\n{LISTED.source}"),))
    for name in *SHIPPED, str(tmp_path):
        shown = prompts(name, hidden_workloads=1)
        texts = [shown.for_task(LISTED), shown.opening(own)[0]["content"], *map(shown.for_feedback, verdicts)]
        assert "16" in texts[0] and not re.search(r"(?<![\d.])7919\b", " ".join(texts)), name


def test_a_data_sets_prompt_gains_only_what_the_grader_adds(pool):
    chat = (("system", "Be brief."), ("user", "Speed it up."))
    own = replace(TASK, prompt=chat)
    assert [tuple(message.values()) for message in prompts(dtype="bf16").opening(own)] == list(chat)
    dialogue = Dialogue(own, pool, backward := prompts(backward=True), 1)
    assert dialogue.observation.startswith("Be brief.\n\nSpeed it up.\n\nThe backward pass is graded")
    assert dialogue.task.prompt[-1][1] == dialogue.messages[-1]["content"]  # which is what a run stores
    assert backward.opening(dialogue.task) == dialogue.messages
    assert backward.verbatim().opening(own)[-1]["content"] == "Speed it up."


def test_a_template_that_knows_nothing_of_gradients_still_asks_for_them(tmp_path):
    (tmp_path / "task.j2").write_text("Do {{ entry_point }}.")
    (tmp_path / "feedback.j2").write_text("{{ verdict.feedback }}")
    assert prompts(str(tmp_path)).for_task(TASK) == "Do Model."
    assert prompts(str(tmp_path), backward=True).for_task(TASK).startswith("Do Model.\n\nThe backward pass")


@pytest.mark.parametrize("ending", ["WORKLOADS = 3", "WORKLOADS = [{'nothing': 1}]", "WORKLOADS = [{"])
def test_malformed_workloads_are_the_graders_to_report(pool, ending):
    task = Task("malformed", SOURCE + ending)
    for name in SHIPPED:
        dialogue = Dialogue(task, pool, prompts(name), 2)
        dialogue.send(SOLUTION)
        assert (dialogue.receive().status, dialogue.over) == (Status.TASK_ERROR, True)
    assert prompts(hidden_workloads=1).opening(replace(task, prompt=(("user", "Go."),)))[0]["content"] == "Go."


def test_the_env_and_the_adapters_rows_get_the_graders_settings(configured, monkeypatch):
    grader = {"device": "sim", "backward": True, "hidden_workloads": 1}
    monkeypatch.setattr("kernelgym.envs.kernel_env.open_pool", lambda *_: Pool([configured(backward=True).worker]))
    observation, _ = gymnasium.make("KernelGym-v0", tasks=LISTED, grader=grader).reset()
    (row,) = task_dataset(LISTED, grader=grader)
    assert observation == row["prompt"][0]["content"] == prompts(**grader).for_task(LISTED)
    (task,) = from_rows([("row", row)], "rows")
    assert (task.hash, prompts(**grader).opening(task)) == (LISTED.hash, row["prompt"])
