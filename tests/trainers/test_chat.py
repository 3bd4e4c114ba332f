"""One chat format for the cold start, RL and checkpoints, under the real templates that TRL ships."""

import asyncio
import json

import pytest
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)

from kernelgym import Task, UserError, Verdict
from kernelgym.config import load_config
from kernelgym.envs.prompts import EXAMPLE_TASK, Prompts, example_solution
from rewards.verdict import ProfileRow, Status
from tests.support.base_model import OPENS_THINKING, QWEN3, base_model, write_chats
from tests.support.killing import lines
from trainers import cli, hf
from trainers.config import Config, PolicyConfig
from trainers.inference.base import Completion
from trainers.inference.tokens import TokenPolicy
from trainers.launch.plan import make_plan
from trainers.rl.rollout import Rollout
from trainers.sft.tiny import build_tiny_policy
from trainers.sft.train import supervised_rows
from trainers.types import Job, SftExample

TASK = Task.from_file(EXAMPLE_TASK)
ANSWER = f"```python\n{example_solution()}```"


class Scripted:
    """A stand-in for a strong model. It gives these replies in turn, and may be cut off at their ends."""

    def __init__(self, chat, replies, finished):
        self.chat, self.replies, self.finished = chat, iter(replies), finished

    async def generate(self, requests, top_p):
        ids = self.chat.encode(next(self.replies)) + [self.chat.end_of_turn] * self.finished
        return [Completion(ids, [0.0] * len(ids), self.finished)]


def play(pool, chat, replies, finished=True):
    policy = TokenPolicy(Scripted(chat, replies, finished), chat, 4000)
    (episode,) = asyncio.run(Rollout(policy, pool, Prompts("drkernel"), len(replies)).run([TASK], 1, 0, 0))
    return episode.turns


def chat_format(model, **settings):
    return hf.load_chat(model, PolicyConfig(model=model, **settings))


def messages_of(turns):
    pairs = ((("user", turn.observation), ("assistant", turn.reply)) for turn in turns)
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]


@pytest.mark.parametrize("thought", ["Step {}.\n", "<think>\nStep {}.\n</think>\n\n"], ids=["prose", "tags"])
def test_sft_and_rl_show_the_same_tokens_and_five_turns_are_one_row(tmp_path, pool, thought):
    model = base_model(tmp_path)
    chat = chat_format(model, chat_template=load_config(Config, "drkernel-8b").policy.chat_template)
    turns = play(pool, chat, [thought.format(number) + ANSWER for number in range(5)])
    example = SftExample(messages_of(turns), enable_thinking=False)  # as in Dr. Kernel's data
    (row,), _ = supervised_rows([example], chat)
    assert [turn.verdict.correct for turn in turns] == [True] * 5
    for turn in turns:
        start, end = len(turn.prompt_ids), len(turn.prompt_ids) + len(turn.reply_ids)
        assert row["input_ids"][:start] == list(turn.prompt_ids)
        assert row["labels"][start - 1 : end] == [hf.IGNORED, *turn.reply_ids]
    assert len(supervised_rows([example], chat_format(model))[0]) == 5  # under Qwen3's own template


def test_chats_that_would_render_differently_from_rollouts_are_refused(tmp_path):
    settings = [f"policy.model={base_model(tmp_path / 'base')}", f"run.dir={tmp_path / 'run'}"]

    def plan(*overrides):
        return make_plan(load_config(Config, None, [*settings, *overrides]), "run", Job.SFT)

    data = write_chats(tmp_path / "chats.jsonl", enable_thinking=False)
    with pytest.raises(UserError, match=r"line 1: .*<think>.*policy.chat_template=chatml"):
        plan(data)
    assert plan(data, "policy.chat_template=chatml").examples == plan(data, "policy.enable_thinking=false").examples
    calls = write_chats(tmp_path / "calls.jsonl", extra={"tool_calls": [{"name": "run", "arguments": "{}"}]})
    with pytest.raises(UserError, match="more fields"):
        plan(calls)
    with pytest.raises(UserError, match="neither 'chatml' nor a Jinja file"):
        plan(data, "policy.chat_template=chat-ml")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jinja", "{% for %}", "cannot render"),
        ("a.jinja", "hello", "does not show"),
        ("a.jinja", "\n", "is empty"),
        ("a.json", '{"chat_template": "{{ messages }}"}', "as a .jinja file"),
    ],
)
def test_a_broken_template_is_named(tmp_path, name, text, words):
    (file := tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name} {words}"):
        chat_format(base_model(tmp_path / "base"), chat_template=str(file))


@pytest.mark.parametrize(
    "overrides",
    [["policy.chat_template=chatml"], ["policy.enable_thinking=false", "policy.lora.rank=32"]],
    ids=["chatml", "adapter"],
)
def test_a_checkpoint_renders_as_its_run_did_and_stops_under_plain_generate(tmp_path, monkeypatch, overrides):
    monkeypatch.setattr("trainers.cli.exit_on_sigterm", lambda: None)
    base, run = base_model(tmp_path / "base"), tmp_path / "run"
    fit = "sft.epochs=40", "sft.learning_rate=1e-2", "policy.lora.modules=[q_proj,v_proj,o_proj,down_proj]"
    data = write_chats(tmp_path / "chats.jsonl", enable_thinking=False)
    cli.sft("quickstart", [f"policy.model={base}", data, f"run.dir={run}", *fit, *overrides])
    checkpoint = run / "checkpoints" / "step-0"
    tokenizer, model = AutoTokenizer.from_pretrained(checkpoint), AutoModelForCausalLM.from_pretrained(checkpoint)
    question = [{"role": "user", "content": "ping"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    policy = load_config(Config, run / "config.yaml").policy
    for name in base, str(checkpoint):
        assert inputs["input_ids"][0].tolist() == hf.load_chat(name, policy).prompt_ids(question)
    if (checkpoint / "adapter_config.json").exists():  # transformers reads only the base model's
        model.generation_config = GenerationConfig.from_pretrained(checkpoint)
    output = model.generate(**inputs, max_new_tokens=30, output_scores=True, return_dict_in_generate=True)
    assert tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :]) == "pong<|im_end|>"
    assert tokenizer.eos_token == "<|im_end|>"
    last = lines(run / "sft-metrics.jsonl")[-1]
    assert last["sft/end_probability"] == pytest.approx(output.scores[-1].softmax(-1).max().item(), rel=1e-3)
    assert last["sft/tokens"] == 8 * output.sequences.shape[1]
    assert last["time/tokens_per_second"] > 0 < last["time/peak_memory_gb"]


def test_chatml_ends_turns_with_another_token_where_it_must(tmp_path, caplog):
    for part in build_tiny_policy([], seed=0):
        part.save_pretrained(tmp_path)
    chat = chat_format(str(tmp_path), chat_template="chatml")
    assert chat.prompt([{"role": "user", "content": "?"}]) == "<|im_start|>user\n?<|end|>\n<|im_start|>assistant\n"
    assert (chat.stop_ids, "has no <|im_end|>" in caplog.text) == ((chat.tokenizer.eos_token_id,), True)


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize(("template", "opening"), [(QWEN3, "<think>\n"), (OPENS_THINKING, "")])
def test_thinking_that_was_cut_off_is_neither_graded_nor_kept(tmp_path, pool, template, opening, special_tags):
    chat = chat_format(base_model(tmp_path, template, special_tags), keep_thinking=False)
    replies = [f"{opening}A draft:\n{ANSWER}\nBut wait", f"{opening}Done.\n</think>\n\n{ANSWER}\nThat"]
    cut, answered = play(pool, chat, replies, finished=False)
    assert (cut.verdict.status, "still thinking" in cut.verdict.feedback) == ("no_code", True)
    assert "A draft" not in chat.tokenizer.decode(answered.prompt_ids)
    assert answered.verdict.correct


@pytest.mark.parametrize(("template", "opening"), [(QWEN3, "[THINK]"), (OPENS_THINKING, "")])
def test_another_models_special_thinking_tags_reach_the_grader(tmp_path, pool, template, opening):
    chat = chat_format(base_model(tmp_path, template, special_tags=True, tags=("[THINK]", "[/THINK]")))
    turns = play(pool, chat, [f"{opening}A draft:\n{ANSWER}\nBut", f"{opening}Done.[/THINK]{ANSWER}"], finished=False)
    assert [turn.verdict.status for turn in turns] == ["no_code", "correct"]


def test_the_cold_start_closes_the_thinking_that_a_template_opens(tmp_path):
    chat = chat_format(base_model(tmp_path, OPENS_THINKING))
    for reply, taught in ("<think>\nhm\n</think>\n\nyes", "hm\n</think>\n\nyes"), ("yes", "\n</think>\n\nyes"):
        example = SftExample([{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}])
        (row,), _ = supervised_rows([example], chat)
        assert chat.reply_text([token for token in row["labels"] if token != hf.IGNORED]) == taught


@pytest.mark.parametrize("status", Status)
def test_dr_kernels_prompt_gives_feedback_as_json(status):
    timed = {"speedup": 1.23456789, "solution_ms": 2.0, "time_share": 0.5, "profile": (ProfileRow("k", True, 1, 2.0),)}
    verdict = Verdict(status=status, feedback="x < 'y' é", **timed if status is Status.CORRECT else {})
    text = Prompts("drkernel").for_feedback(verdict)
    report = json.loads(text[text.index("{") : text.rindex("}") + 1])
    assert verdict.feedback in text
    if status.scored:
        assert (report["correctness"], report["decoy_kernel"]) == (verdict.correct, status is Status.HACK)
        assert report["compiled"] == (status not in (Status.COMPILE_ERROR, Status.NO_CODE))
    if verdict.correct:
        keys = "speedup", "kernel_runtime", "num_custom_kernel", "custom_kernel_cuda_time_in_profiling_us"
        assert [report[key] for key in keys] == [1.235, 2.0, 1, 1000.0]
