import asyncio
from concurrent.futures import Future
from itertools import islice

import pytest
import torch

from kernelgym import load_tasks
from kernelgym.envs.prompts import Prompts
from rewards.verdict import Status, Verdict
from tests.support.helpers import SWISH, eventually
from trainers import hf
from trainers.chat import ChatFormat
from trainers.config import PolicyConfig
from trainers.inference.base import ChatCompletion, Request
from trainers.inference.in_process import InProcessEngine, draw
from trainers.inference.tokens import TokenPolicy
from trainers.rl.rollout import Rollout
from trainers.rl.task_sampler import task_order
from trainers.sft.tiny import build_tiny_policy
from trainers.types import Row, StopReason

CONFIG = PolicyConfig(model="tiny", temperature=0.8)


@pytest.fixture(scope="module")
def tiny():
    model, tokenizer = build_tiny_policy([[{"content": SWISH.source}]] * 2, seed=0)
    hf.prepare_for_rl(model, CONFIG.temperature)
    return model, tokenizer


def engine(model, stops, **settings):
    return InProcessEngine(model, stops, CONFIG.model_copy(update=settings))


@pytest.fixture
def wait():
    """Like `asyncio.run`, but every call is on one event loop, as in training."""
    with asyncio.Runner() as runner:
        yield runner.run


def test_sampling_follows_each_requests_seed_and_reports_the_trainers_logprobs(tiny):
    model, _ = tiny
    stops = range(0, 300, 15)
    requests = [Request(list(range(20, 23 + 5 * (seed % 3))), 12, seed) for seed in range(9)]
    together = asyncio.run(engine(model, stops).generate(requests))
    alone = asyncio.run(engine(model, stops, batch_size=1).generate(requests))
    assert [completion.ids for completion in together] == [completion.ids for completion in alone]
    assert len({tuple(completion.ids) for completion in together}) == len(requests)
    assert {completion.finished for completion in together} == {True, False}
    for request, completion in zip(requests, together, strict=True):
        logprobs = hf.reply_logprobs(model, [Row(request.prompt_ids, completion.ids)], model.device)[0].tolist()
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)
        assert [token in stops for token in completion.ids] == [False] * (len(logprobs) - 1) + [completion.finished]


@pytest.mark.parametrize(("top_p", "shares"), [(1, [0.1, 0.6, 0.3]), (0.8, [0, 2 / 3, 1 / 3])])
def test_draws_follow_the_distribution(top_p, shares):
    uniforms = (torch.arange(300, dtype=torch.float64) + 0.5) / 300
    tokens, logprobs = draw(torch.tensor([0.1, 0.6, 0.3]).log().expand(300, 3), top_p, uniforms)
    assert (tokens.bincount(minlength=3) / 300).tolist() == pytest.approx(shares)
    assert logprobs.exp().tolist() == pytest.approx([shares[token] for token in tokens])


def test_a_rollout_keeps_the_sampled_ids_and_stops_at_the_context(tiny, pool, wait):
    model, tokenizer = tiny
    chat = ChatFormat(tokenizer, CONFIG)
    rollout = Rollout(TokenPolicy(engine(model, []), chat, 10), pool, Prompts("short"), max_turns=2, cohort=3)
    episodes = wait(rollout.run([SWISH, SWISH], samples=2, seed=1, version=7))
    assert episodes == wait(rollout.run([SWISH, SWISH], samples=2, seed=1, version=7))
    assert episodes != wait(rollout.run([SWISH, SWISH], samples=2, seed=2, version=7))
    assert [episode.group for episode in episodes] == [0, 0, 1, 1]
    assert len({tuple(turn.reply_ids) for episode in episodes for turn in episode.turns}) == 8
    first, second = episodes[0].turns
    assert (first.stop, first.policy_version, first.verdict.status) == (StopReason.LENGTH, 7, "no_code")
    assert first.verdict.feedback in tokenizer.decode(second.prompt_ids)
    assert any(chat.encode(turn.reply) != turn.reply_ids for episode in episodes for turn in episode.turns)

    chat.context = len(first.prompt_ids) + 4
    (cramped,) = wait(rollout.run([SWISH], samples=1, seed=1, version=0))
    assert cramped.out_of_context
    assert [(turn.stop, len(turn.reply_ids)) for turn in cramped.turns] == [(StopReason.CONTEXT, 4)]


class Delays:
    """A policy and a pool that note what happens. If `slow`, episode 0's first verdict waits for all of episode 1."""

    def __init__(self, slow=False):
        self.events, self.slow = [], slow

    async def complete(self, requests, top_p):
        self.events += [f"generate {request.episode}" for request in requests]
        return [ChatCompletion(f"{request.episode}.{len(request.messages)}", StopReason.END) for request in requests]

    async def offload(self):
        self.events.append("sleep")

    def submit(self, task, reply, **_):
        if self.slow and reply == "0.1":
            eventually(lambda: self.events.count("graded 1") == 2)
        self.events.append(f"graded {reply[0]}")
        (future := Future()).set_result(Verdict(status=Status.INCORRECT))
        return future


def test_an_episode_goes_at_its_own_pace_unless_the_gpu_is_shared():
    def events(cohort):
        delays = Delays(slow=cohort == 1)
        asyncio.run(Rollout(delays, delays, Prompts("short"), 2, cohort).run([SWISH], 2, 0, 0))
        return delays.events

    assert [event for event in events(1) if "graded" in event] == ["graded 1", "graded 1", "graded 0", "graded 0"]
    assert [event.split()[0] for event in events(None)] == ["generate", "generate", "sleep", "graded", "graded"] * 2


def test_a_rollout_that_is_cancelled_leaves_no_job_queued():
    futures, stuck = [], Delays()
    stuck.submit = lambda *_, **__: futures.append(Future()) or futures[-1]
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(Rollout(stuck, stuck, Prompts("short"), 2, 2).run([SWISH], 4, 0, 0), 0.2))
    assert [future.cancelled() for future in futures] == [True] * 4


def test_sampling_can_be_cancelled_between_tokens(tiny, wait):
    sampler = engine(tiny[0], [])
    with pytest.raises(TimeoutError):
        wait(asyncio.wait_for(sampler.generate([Request([20], 10**6, 0)]), 0.05))
    assert torch.is_grad_enabled()
    assert len(wait(sampler.generate([Request([20], 2, 0)]))[0].ids) == 2


def test_every_end_token_stops_a_reply(tiny):
    assert set(ChatFormat(tiny[1], CONFIG, ends=[2, 3]).stop_ids) == {tiny[1].eos_token_id, 2, 3}


def test_a_batch_depends_on_seed_and_position_alone():
    tasks = load_tasks("builtin")[:5]
    stream = list(islice(task_order(tasks, 0, 0), 15))
    assert all(set(stream[start : start + 5]) == set(tasks) for start in (0, 5, 10))
    assert all(list(islice(task_order(tasks, 0, start), 4)) == stream[start : start + 4] for start in range(11))
    assert list(islice(task_order(tasks, 1, 0), 15)) != stream
