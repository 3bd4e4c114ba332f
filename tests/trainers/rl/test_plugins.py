"""A user's wrappers, environment, estimator and score, named by import path."""

import asyncio
import sys

import pytest

from kernelgym import Task, UserError
from kernelgym.config import load_config
from kernelgym.envs.prompts import Prompts
from rewards.plugins import PluginError
from tests.support.agents import ReadyPool, call, calling
from tests.support.helpers import SWISH
from trainers.config import Config
from trainers.inference.base import ChatCompletion
from trainers.launch.plan import make_plan
from trainers.report.scoring import new_scoring
from trainers.rl.advantages import assign_credit
from trainers.rl.envs import Envs
from trainers.rl.rollout import Rollout
from trainers.run.episodes import read_episodes, save_episodes
from trainers.types import Job, StopReason

SOURCE = """\
import gymnasium
from kernelgym.env import KernelEnv

class Fails(gymnasium.Wrapper):
    def step(self, action):
        return 1 / 0

def fails(returns):
    return {}["key"]

class Greets(gymnasium.ObservationWrapper):
    def __init__(self, env, word="Hi"):
        super().__init__(env)
        self.word = word

    def observation(self, text):
        return f"{self.word}. {text}"

class Counts(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward + 100 * self.steps

class Nan(gymnasium.RewardWrapper):
    def reward(self, reward):
        return float("nan")

class Forgets(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}

class Doubles(KernelEnv):
    def step(self, action):
        text, reward, *rest = super().step(action)
        return text, 2 * reward, *rest

if "Doubles-v0" not in gymnasium.registry:
    gymnasium.register("Doubles-v0", Doubles)

class Rewrites(gymnasium.ActionWrapper):
    def action(self, reply):
        return reply.replace("2", "3")

def ranks(returns):
    return map(sorted(returns).index, returns)

def short(returns):
    return returns[1:]

def of_turn(verdict, turn):
    return 1000 * turn.number + 10 * turn.tokens + len(turn.code) / 100
"""
REPLY = "```python\nspeedup = 2\n```"


@pytest.fixture(autouse=True)
def users_folder(tmp_path_factory, monkeypatch):
    (folder := tmp_path_factory.getbasetemp() / "plugins").mkdir(exist_ok=True)
    (folder / "mine.py").write_text(SOURCE)
    (folder / "typo.py").write_text("import math\nmaht.pi\n")
    monkeypatch.chdir(folder)
    path = list(sys.path)
    yield
    assert sys.path == path


class Repeats:
    def __init__(self):
        self.requests = []

    async def complete(self, requests, top_p):
        self.requests += requests
        write = calling(call("write", code="speedup = 2"))
        return [
            ChatCompletion(REPLY, StopReason.END, [1], [2, 3, 4], [0.0] * 3, write if r.tools else None)
            for r in requests
        ]

    async def offload(self):
        pass


def settings(*overrides):
    return load_config(Config, "quickstart", overrides)


def rollout_for(*overrides):
    return Rollout(Repeats(), ReadyPool(), Prompts("short"), 2, envs=Envs(settings(*overrides)))


def rewards(rollout, task=SWISH):
    return [turn.reward for episode in asyncio.run(rollout.run([task], 1, 0, 0)) for turn in episode.turns]


def test_wrappers_change_what_the_policy_sees_and_is_paid_and_keep_their_state():
    rollout = rollout_for("env.wrappers=[{path: 'mine:Greets', word: Hello},'mine:Counts']")
    task = Task("t", SWISH.source, prompt=(("system", "Be brief."), ("user", "Go.")))
    assert rewards(rollout, task) + rewards(rollout) == [104, 204, 304, 404]
    assert [(message["role"], message["content"]) for message in rollout.policy.requests[1].messages] == [
        ("system", "Hello. Be brief."),
        ("user", "Go."),
        ("assistant", REPLY),
        ("user", "Hello. Right."),
    ]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["env.id=mine:Doubles-v0"], [8, 8]),
        (["reward.score=mine:of_turn"], [1030.12, 2030.12]),
        (["env.wrappers=[{path: 'gymnasium.wrappers:ClipReward', max_reward: 1}]"], [1, 1]),
        (
            ["env.id=KernelAgent-v0", "env.wrappers=[{path: 'gymnasium.wrappers:TimeLimit', max_episode_steps: 2}]"],
            [0, 4],
        ),
    ],
)
def test_the_environments_reward_is_what_is_trained_on(overrides, expected):
    (episode,) = asyncio.run(rollout_for(*overrides).run([SWISH], 1, 0, 0))
    assert [turn.reward for turn in episode.turns] == pytest.approx(expected)
    (credited,) = assign_credit([episode], settings().reward, settings().algorithm)
    assert credited.credits[0].turn_return == pytest.approx(sum(t.reward * t.attempts for t in episode.turns))


def test_the_code_that_was_graded_is_stored_and_our_failure_is_not_the_wrappers(tmp_path):
    rollout = rollout_for("env.wrappers=['mine:Rewrites']")
    save_episodes(tmp_path, "train-1", asyncio.run(rollout.run([SWISH], 1, 0, 0)))
    turn = next(read_episodes(tmp_path / "episodes" / "train-1.jsonl")).turns[0]
    assert (turn.reply, turn.solution, turn.speedup) == (REPLY, "speedup = 3\n", 3)
    rollout.pool.graded = None
    with pytest.raises(AttributeError):
        rewards(rollout)


def test_an_estimator_gets_one_groups_returns():
    group = [asyncio.run(rollout_for(*own).run([SWISH], 1, 0, 0))[0] for own in (["env.id=mine:Doubles-v0"], [])]
    config = settings("algorithm.estimator=mine:ranks")
    credited = assign_credit(group, config.reward, config.algorithm)
    assert [[credit.advantage for credit in episode.credits] for episode in credited] == [[1, 1], [0, 0]]
    with pytest.raises(UserError, match="imports only with"):  # the run may be a stranger's
        new_scoring(config.model_dump(mode="json"), ["algorithm.gamma=0.5"])


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("Fails", r"ZeroDivisionError.*mine\.py, line 6"),
        ("Nan", "finite number"),
        ("Forgets", "the info that it was given"),
    ],
)
def test_a_wrapper_that_fails_stops_the_run(wrapper, words):
    with pytest.raises(PluginError, match=words):
        rewards(rollout_for(f"env.wrappers=['mine:{wrapper}']"))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("algorithm.estimator=mine:fails", r"KeyError.*mine\.py, line 9"),
        ("algorithm.estimator=mine:short", "one finite number for each return"),
        ("algorithm.estimator=typo:f", r"NameError.*typo\.py, line 2"),
        ("env.wrappers=['mine.py:Greets']", "with no .py"),
        ("env.wrappers=[Greets]", "expected module:Class"),
        ("env.wrappers=[{path: 'mine:Greets', wrod: Hi}]", "wrod"),
        ("env.id=KernelAgnet-v0", "Did you mean: `KernelAgent`"),
        ("env.id=KernelAgent-v0", "only for tasks.source=opaque-chains"),
    ],
)
def test_a_bad_plug_in_is_refused_before_any_work(override, words):
    with pytest.raises((UserError, PluginError), match=words):
        make_plan(settings(override), "run", Job.TRAIN)
