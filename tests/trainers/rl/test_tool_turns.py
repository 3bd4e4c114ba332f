"""Episodes with tools: their chat formats, their credit, and their rows."""

import asyncio
import math
from itertools import product

import pytest
import torch

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.envs.prompts import Prompts
from kernelgym.envs.tools import schema
from tests.support.agents import ReadyPool, call, calling, hermes
from tests.support.base_model import QWEN3, base_model
from tests.support.helpers import SWISH
from trainers import hf
from trainers.chat import ChatFormat
from trainers.config import Config, PolicyConfig
from trainers.inference.base import ChatCompletion, Completion
from trainers.inference.tokens import TokenPolicy
from trainers.learner.packing import pack
from trainers.rl.advantages import assign_credit
from trainers.rl.envs import Envs
from trainers.rl.playing import NOT_RUN
from trainers.rl.rollout import Rollout
from trainers.run.episodes import read_episodes, save_episodes
from trainers.run.metrics import episode_metrics
from trainers.sft.train import supervised_rows
from trainers.tool_calls import answers
from trainers.types import Row, SftExample, StopReason

PROFILE, SUBMIT, WRITE = call("profile", target="reference"), call("submit"), call("write", code="speedup = 2")


def settings(*overrides):
    return load_config(Config, "quickstart-tools", ["policy.max_context_tokens=30000", *overrides])


def play(policy, config, samples=1):
    rollout = Rollout(policy, ReadyPool(), Prompts("short"), config.env.max_turns, envs=Envs(config))
    return asyncio.run(rollout.run([SWISH], samples, 0, 0))


class Writes:
    """A stand-in for a strong model's engine. A reply is text, or a message that it writes as its template shows it."""

    def __init__(self, chat, replies):
        self.chat, self.replies, self.tokens = chat, iter(replies), TokenPolicy(self, chat, 4000)

    async def complete(self, requests, top_p):
        (self.request,) = requests
        return await self.tokens.complete(requests, top_p)

    async def offload(self):
        pass

    async def generate(self, requests, top_p):
        if not requests:
            return []
        if isinstance(reply := next(self.replies), str):
            ids = self.chat.encode(reply.removesuffix("...")) + [self.chat.end_of_turn] * (not reply.endswith("..."))
        else:
            ids = self.chat.call_ids(self.request.messages, reply, None, self.request.tools)
        return [Completion(ids, [0.0] * len(ids), ids[-1] in self.chat.stop_ids)]


def chat_format(folder, template=QWEN3, **policy):
    return hf.load_chat(model := base_model(folder, template), PolicyConfig(model=model, **policy))


def rows_of(episode):
    return pack([Row(turn.prompt_ids, turn.reply_ids) for turn in episode.turns])


@pytest.mark.parametrize(
    ("template", "policy", "rows"),
    [
        (QWEN3, {"chat_template": "chatml"}, 1),
        (QWEN3, {}, 1),
        (QWEN3, {"enable_thinking": False}, 2),  # the template drops the empty thinking of earlier replies
        ("qwen3_thinking_2507", {}, 1),
        ("qwen2_5", {}, 1),
        ("qwen3_5_think", {}, 1),
        ("qwen3_coder", {}, 1),
    ],
)
def test_calls_go_through_a_models_own_template_and_sft_teaches_the_same_tokens(tmp_path, template, policy, rows):
    chat, thought = chat_format(tmp_path, template, **policy), {"reasoning_content": "Hm."}
    replies = [calling(PROFILE, content="Let me look.") | thought, calling(WRITE, SUBMIT) | thought]
    (episode,) = play(Writes(chat, replies), settings())
    first, second = episode.turns
    assert (first.verdict, first.results, second.code, second.reward) == (
        None,
        ("profile_reference",),
        "speedup = 2",
        4,
    )
    assert "on hidden inputs" in chat.tokenizer.decode(first.prompt_ids)
    assert "profile_reference" in chat.tokenizer.decode(second.prompt_ids)
    assert len(rows_of(episode)) == rows

    messages = [{"role": "user", "content": first.observation}, first.message, *answers(first.message, first.results)]
    taught, _ = supervised_rows([SftExample([*messages, second.message], tools=episode.tools)], chat)
    assert [row["input_ids"] for row in taught] == [[*r[-1].prompt_ids, *r[-1].reply_ids] for r in rows_of(episode)]
    learnt = [token for row in taught for token in row["labels"] if token != hf.IGNORED]
    assert learnt == [*first.reply_ids, *second.reply_ids]


def test_a_template_without_tools_is_refused_and_a_checkpoint_keeps_its_parser(tmp_path):
    with pytest.raises(UserError, match=r"does not show tool calls.*chat_template=chatml"):
        chat_format(tmp_path, "smollm2").require_tools()
    chat_format(tmp_path, "smollm2", chat_template="chatml").save(tmp_path)
    saved = hf.load_chat(str(tmp_path), PolicyConfig(model="any"))
    assert play(Writes(saved, [hermes(WRITE, SUBMIT)]), settings())[0].verdicts[0].correct


@pytest.mark.parametrize("policy", [{}, {"chat_template": "chatml"}])
def test_no_reply_breaks_a_rollout_and_the_episode_is_stored_whole(tmp_path, policy):
    broken = [
        '<tool_call>{"name": "check"</tool_call>',
        "<tool_call>[1]</tool_call>",
        hermes({"name": 3}),
        "<think>...",
    ]
    odd = [{"name": "write", "arguments": [1]}, call("wirte", code="\ud800", logprobs=[[1], "]"])]
    replies = [*broken, *map(hermes, odd), f"<think>{hermes(SUBMIT)}</think>{hermes(WRITE, SUBMIT, PROFILE)}", "Done."]
    config = settings("env.max_turns=2", "env.max_calls=20")
    (episode,) = play(Writes(chat_format(tmp_path, **policy), replies), config)
    assert ["malformed" in turn.observation for turn in episode.turns[1:6]] == [True] * 4 + [False]
    assert "Did you mean 'write'" in episode.turns[6].observation and episode.turns[6].results[2] == NOT_RUN
    assert [len(attempt.turns) for attempt in episode.attempts] == [7, 1]

    save_episodes(tmp_path, "train-1", assign_credit([episode], config.reward, config.algorithm))
    (stored,) = read_episodes(tmp_path / "episodes" / "train-1.jsonl")
    assert (stored.version, [turn.message for turn in stored.turns]) == (2, [turn.message for turn in episode.turns])
    assert [(turn.score, turn.turn_return) for turn in stored.turns] == [(None, 8)] * 6 + [(4, 8), (4, 4)]
    for rewards in True, False:
        metrics = episode_metrics([stored.as_episode(rewards)], config.reward)
        assert (metrics["reward"], metrics["turns"], metrics["calls_write"], metrics["fast@2"]) == (4, 8, 2, 1)


def test_a_full_context_grades_the_workspace(tmp_path):
    chat, config = chat_format(tmp_path, chat_template="chatml"), settings("env.max_turns=3")
    (whole,) = play(Writes(chat, [hermes(WRITE), "Done."]), config)
    chat.context = len(whole.turns[1].prompt_ids)
    (episode,) = play(Writes(chat, [hermes(WRITE)]), config)
    (turn,) = episode.turns
    assert (episode.out_of_context, turn.verdict.correct, turn.reward, turn.attempts) == (True, True, 4, 3)
    assert episode_metrics([episode], config.reward)["reward"] == 4


def test_a_prompt_keeps_the_ids_that_were_sampled(tmp_path):
    chat = chat_format(tmp_path, chat_template="chatml")
    messages = [{"role": "user", "content": "?"}]
    earlier = [*chat.prompt_ids(messages), *chat.encode("<thi"), *chat.encode("nk>"), chat.end_of_turn]
    messages += [{"role": "assistant", "content": "<think>"}, {"role": "user", "content": "!"}]
    ids = chat.prompt_ids(messages, (), earlier)
    assert ids[: len(earlier)] == earlier != chat.prompt_ids(messages)[: len(earlier)]
    assert chat.tokenizer.decode(ids) == chat.prompt(messages)
    assert chat.prompt_ids(messages[2:], (), earlier) == chat.prompt_ids(messages[2:])


ACTIONS = [calling(call("write", code="speedup = 0.5")), calling(WRITE), calling(SUBMIT), calling(content="Done.")]


class Follows:
    """A policy that takes given actions."""

    def __init__(self, choices):
        self.choices = iter(choices)

    async def complete(self, requests, top_p):
        return [ChatCompletion("", StopReason.END, message=ACTIONS[next(self.choices)])]

    async def offload(self):
        pass


@pytest.mark.parametrize(
    "setting",
    [
        "algorithm.gamma=0.4",
        "env.wrappers=[{path: 'gymnasium.wrappers:ClipReward', max_reward: 3}]",
        "env.wrappers=[{path: 'gymnasium.wrappers:TimeLimit', max_episode_steps: 2}]",
    ],
)
def test_stopping_early_earns_what_submitting_again_does(setting):
    config = settings("env.max_turns=3", setting)
    group = [play(Follows(choices), config)[0] for choices in ([1, 2, 2, 2], [1, 3], [1, 2, 3], [1, 1, 3])]
    credited = assign_credit(group, config.reward, config.algorithm)
    assert len({episode.credits[0].turn_return for episode in credited}) == 1
    assert not any(credit.advantage for episode in credited for credit in episode.credits)


def test_a_call_that_its_template_cannot_read_or_show_is_malformed_and_not_a_final_reply(tmp_path):
    tokenizer = hf.load_tokenizer(base_model(tmp_path, "gptoss"))
    tokenizer.add_special_tokens({"eos_token": "<|return|>", "extra_special_tokens": ["<|call|>", "<|end|>"]})
    chat = ChatFormat(tokenizer, PolicyConfig(model="any"), ends=tokenizer.convert_tokens_to_ids("<|call|>"))
    prompt = chat.prompt_ids([{"role": "user", "content": "?"}], tools := [schema("check")])
    thought = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    whole, unread = " to=functions.check<|channel|>commentary json<|message|>{}<|call|>", "check<|message|>{}<|call|>"
    replies = thought.format("Hm.") + whole, thought.format("<|channel|>final<|message|>") + whole, unread
    assert [bool(chat.read_calls(prompt, chat.encode(reply), tools)) for reply in replies] == [True, False, False]


@pytest.mark.parametrize(("estimator", "biased"), [("trloo", False), ("grpo", True)])
def test_the_gradient_is_unbiased_over_every_group_of_episodes_with_tool_turns(estimator, biased):
    """Every episode of a real environment, under a policy with its own logits after each history."""
    config = settings("env.max_turns=2", "env.max_calls=3", f"algorithm.estimator={estimator}")
    episodes = {}
    for choices in product(range(len(ACTIONS)), repeat=3):
        (episode,) = play(Follows(choices), config)
        episodes[choices[: len(episode.turns)]] = episode
    assert {(len(e.turns), len(e.attempts)) for e in episodes.values()} == {(1, 1), (2, 1), (3, 1), (3, 2)}

    histories = sorted({choices[:at] for choices in episodes for at in range(len(choices))})
    logits = torch.randn(len(histories), 4, dtype=torch.float64, generator=torch.manual_seed(0)).requires_grad_()
    table = logits.log_softmax(-1)
    logprobs = {c: table[[histories.index(c[:at]) for at in range(len(c))], list(c)] for c in episodes}
    chances = {choices: math.exp(own.sum().item()) for choices, own in logprobs.items()}
    assert sum(chances.values()) == pytest.approx(1)
    expected_reward = sum(
        own.sum().exp() * sum(t.reward * t.attempts for t in episodes[c].turns) for c, own in logprobs.items()
    )

    weights = {choices: torch.zeros(len(choices), dtype=torch.float64) for choices in episodes}
    for group in product(episodes, repeat=2):
        credited = assign_credit([episodes[choices] for choices in group], config.reward, config.algorithm)
        for choices, episode in zip(group, credited, strict=True):
            advantages = torch.tensor([credit.advantage for credit in episode.credits], dtype=torch.float64)
            weights[choices] += math.prod(map(chances.get, group)) * advantages / len(group)
    surrogate = sum((weights[choices] * own).sum() for choices, own in logprobs.items())
    true, ours = (torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (expected_reward, surrogate))
    assert true.norm() > 0.1
    assert torch.allclose(ours, true, atol=1e-9) != biased
