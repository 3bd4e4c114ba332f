import math

import gymnasium
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

from kernelgym import UserError, Verdict
from kernelgym.config import EpisodeConfig
from kernelgym.envs.prompts import Prompts
from kernelgym.envs.tools import TOOLS
from rewards.verdict import Status
from tests.support.agents import ReadyPool, call
from tests.support.helpers import SWISH, WRONG

SUBMIT = call("submit")
SEEN = []


def noting(verdict, turn):
    SEEN.append(turn)
    return 1.0


def start(pool=None, solution="", **settings):
    env = gymnasium.make("KernelAgent-v0", pool=pool or ReadyPool(), grader={"device": "sim"}, **settings)
    prompt, info = env.reset(options={"task": SWISH, "solution": solution})
    return env, prompt, info


def test_an_agent_solves_a_task_with_every_tool(pool):
    env, prompt, info = start(pool, max_turns=2)
    assert "submit it 2 times" in prompt and "End your reply" not in prompt
    assert [tool["function"]["name"] for tool in info["tools"]] == list(EpisodeConfig().tools) == list(TOOLS)

    def reply(*action, **arguments):
        text, reward, terminated, truncated, info = env.step(call(*action, **arguments))
        assert (reward, terminated, truncated, "verdict" in info) == (0, False, False, False)
        return text

    assert "1x sigmoid" in reply("profile", target="reference")
    assert "torch.Size([20, 50])" in reply("run", code="import task\nprint(task.get_inputs()[0].shape)")
    reply("write", code=f"```python\n{WRONG}```")
    assert reply("check").startswith("Incorrect")
    reply("edit", old="y = tl.sigmoid(x)", new="y = x * tl.sigmoid(x)")
    assert "1x kernel" in reply("profile", target="solution")
    text, reward, terminated, _, info = env.step(SUBMIT)
    assert (info["verdict"]["status"], info["turn"], terminated) == ("correct", 1, False)
    assert text.startswith("Correct") and reward > 2 and info["used"]["calls"] == 7
    assert env.step("Done.")[1:3] == (reward, True)
    env.close()
    assert pool.submit(SWISH, "").result().status == "no_code"  # a pool that it was given stays open


def test_gymnasiums_checker_passes(pool):
    check_env(
        gymnasium.make("KernelAgent-v0", tasks=[SWISH], pool=pool, prompt=Prompts("short")).unwrapped,
        skip_render_check=True,
    )


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ({}, "malformed"),
        ({"name": ["write"]}, "malformed"),
        (call("proflie"), "Did you mean 'profile'"),
        (call("x" * 10_000), "Choose from: check, edit"),
        (call("write"), "code: Field required. write takes code"),
        (call("write", code=1), "valid string"),
        (call("write", code="x", path="/etc/passwd"), "path: Extra inputs"),
        (call("write", code="x" * 200_000), "at most 100000"),
        (call("profile", target="both"), "'reference' or 'solution'"),
        ({"name": "write", "arguments": '{"code": "x'}, "not whole JSON"),
        ({"name": "write", "arguments": "[" * 100_000}, "not whole JSON"),
        ({"name": "check", "arguments": [1]}, "check takes no arguments"),
        (call("edit", old="", new="x"), "at least 1 character"),
        (call("edit", old="value", new="value"), "old and new are the same"),
        (call("edit", old="up=2", new=""), "The nearest line is:\nspeedup = 2"),
        (call("edit", old="a = 1", new=""), "occurs 2 times"),
        (call("edit", old="a = 1\nvalue  = 2", new=""), "The nearest line is:\nvalue = 2"),
    ],
)
def test_a_bad_call_gets_a_short_reply_costs_a_call_and_changes_nothing(action, words):
    env, *_ = start(pool := ReadyPool(), solution=(code := "a = 1\nvalue = 2\na = 1\nspeedup = 2"), max_tokens=10**6)
    text, reward, terminated, _, info = env.step(action)
    assert words in text and len(text) < 250
    assert (reward, terminated, info["used"]["calls"]) == (0, False, 1)
    env.step(SUBMIT)
    assert pool.graded == [code]


def test_an_empty_workspace_costs_no_attempt_and_calls_come_in_an_endpoints_form_too():
    env, *_ = start(max_turns=1)
    for action in SUBMIT, call("check"), call("edit", old="a", new="b"):
        assert env.step(action)[:3] == ("solution.py is empty. Call write first.", 0, False)
    env.step({"id": "1", "function": {"name": "write", "arguments": '{"code": "\\ufeffspeedup = 2\\r\\n"}'}})
    assert env.step({"name": "submit", "arguments": ""})[4]["code"] == "speedup = 2\n"
    with pytest.raises(ResetNeeded):
        env.step(SUBMIT)


@pytest.mark.parametrize(
    ("actions", "settings", "rewards"),
    [
        ([call("write", code="speedup = 2"), "Done."], {}, [0, 12]),
        ([call("write", code="speedup = 2"), SUBMIT, SUBMIT, SUBMIT], {}, [0, 4, 4, 4]),
        ([call("write", code="speedup = 2"), SUBMIT, call("write", code="hack"), "Done."], {}, [0, 4, 0, 8]),
        ([call("write", code="speedup = 2"), call("check")], {"max_calls": 2}, [0, 12]),
        ([call("write", code="speedup = 2"), SUBMIT], {"max_calls": 2}, [0, 12]),
        ([call("write", code="speedup = 2")], {"max_tokens": 5}, [12]),
        (["```python\nspeedup = 2\n```"], {}, [12]),
        ([call("write", code="speedup = 2"), "It was ```python\nspeedup = 3\n```"], {}, [0, 12]),
        (["I give up."], {"reward": {"score": "cuda_agent"}, "grader": {"baseline": "both"}}, [-3]),
    ],
)
def test_however_an_episode_ends_all_of_its_attempts_are_scored(actions, settings, rewards):
    env = gymnasium.make("KernelAgent-v0", pool=ReadyPool(), **settings)
    env.reset(options={"task": SWISH})
    steps = [env.step(action) for action in actions]
    assert [step[1] * step[4].get("attempts", 1) for step in steps] == rewards
    assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert steps[-1][4]["turn"] == 3 and steps[-1][4]["verdict"]


def test_spent_device_time_leaves_the_other_tools():
    env, *_ = start(max_device_seconds=2, max_calls=6, max_turns=1)
    replies = [env.step(call("run", code="1"))[0] for _ in range(3)]
    assert replies[:2] == ["script  1"] * 2 and "device time is spent" in replies[2] and "left: 3" in replies[2]
    env.step(call("write", code="speedup = 1"))
    assert env.step(SUBMIT)[1] == 3


def test_the_graders_failure_under_a_tool_is_not_scored():
    env, *_ = start(ReadyPool(Verdict(status=Status.INFRA_ERROR)))
    _, reward, terminated, truncated, info = env.step(call("profile", target="reference"))
    assert (math.isnan(reward), terminated, truncated, info["verdict"]["status"]) == (True, False, True, "infra_error")


def test_a_score_sees_all_replies_since_the_last_attempt():
    env, *_ = start(reward={"score": f"{__name__}:noting"})
    SEEN.clear()
    for text, tokens, action in ("a", 5, call("write", code="hack")), ("b", 7, SUBMIT), ("c", 2, "c"):
        env.unwrapped.note_reply(text, tokens)
        env.step(action)
    assert [(turn.reply, turn.code, turn.tokens, turn.number) for turn in SEEN] == [
        ("a\n\nb", "hack", 12, 1),
        ("c", "hack", 2, 2),
    ]


def test_only_the_tools_that_are_offered_work():
    env, _, info = start(tools=["write", "submit"])
    assert len(info["tools"]) == 2 and "no tool 'run'" in env.step(call("run", code="1"))[0]
    with pytest.raises(UserError, match="write and submit must be among"):
        start(tools=["check"])
    with pytest.raises(UserError, match="but got int"):
        env.step(1)
