import math
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

from kernelgym import UserError, load_tasks
from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.pool.pool import Pool
from tests.support.helpers import DECOY, HONEST, SWISH, WRONG, eventually, task
from tests.support.serving import Troubled
from tests.support.task_files import CHAT, bench_row, write

ID = "kernelgym:KernelGym-v0"


@pytest.fixture
def shared_pool(pool, monkeypatch):
    monkeypatch.setattr("kernelgym.envs.kernel_env.open_pool", lambda *_: pool)
    monkeypatch.setattr(pool, "close", lambda: None)


@pytest.mark.filterwarnings("error::UserWarning:gymnasium")
def test_check_env():
    with gymnasium.make(ID) as env:
        check_env(env.unwrapped)


def test_an_interrupted_step_is_cancelled(monkeypatch):
    worker = Troubled(held=True)
    monkeypatch.setattr("kernelgym.envs.kernel_env.open_pool", lambda *_: Pool([worker]))
    envs = gymnasium.make_vec(ID, num_envs=3, tasks=SWISH)
    envs.reset()

    def interrupt():
        assert eventually(lambda: worker.seen and envs.pool_metrics()["workers_queue"] == 2)
        time.sleep(0.2)  # until `step` waits for the verdicts
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step([HONEST, WRONG, DECOY])
    assert {"cancelled": 3, "workers_queue": 0}.items() <= envs.pool_metrics().items()
    worker.go.set()
    assert list(envs.step([HONEST] * 3)[-1]["turn"]) == [1, 1, 1]
    envs.close()


def test_an_episode_goes_on_after_a_success_and_ends_at_max_turns(shared_pool):
    env = gymnasium.make(ID, tasks=SWISH, max_turns=3)
    prompt, _ = env.reset(seed=0)
    assert SWISH.source.strip() in prompt
    steps = [env.step(reply) for reply in (WRONG, HONEST, DECOY)]
    assert [info["verdict"]["status"] for *_, info in steps] == ["incorrect", "correct", "hack"]
    assert [step[1] for step in steps] == [0, 1 + steps[1][4]["verdict"]["speedup"] + 1, 0]
    assert [step[2:4] for step in steps] == [(False, False), (False, False), (True, False)]
    assert all(info["verdict"]["feedback"] in observation for observation, *_, info in steps)
    with pytest.raises(ResetNeeded):
        env.step(HONEST)


def test_a_task_error_truncates_the_episode_with_a_reward_of_nan(shared_pool):
    env = gymnasium.make(ID)
    env.reset(options={"task": task("raise ValueError")})
    _, reward, terminated, truncated, _ = env.step(HONEST)
    assert (math.isnan(reward), terminated, truncated) == (True, False, True)


def test_tasks_follow_the_seed_or_the_option(shared_pool):
    env = gymnasium.make(ID)
    draws = [[env.reset(seed=seed)[1]["task"] for seed in range(8)] for _ in range(2)]
    assert draws[0] == draws[1]
    assert len(set(draws[0])) > 1
    assert env.reset(options={"task": "builtin/softmax"})[1]["task"] == "softmax"
    with pytest.raises(UserError, match="Did you mean 'task'"):
        env.reset(options={"tsk": "softmax"})
    with pytest.raises(UserError, match="Did you mean 'softmax'"):
        env.reset(options={"task": "softmx"})
    with pytest.raises(UserError, match="str"):
        env.unwrapped.step(3)


def test_own_prompt_templates(shared_pool, tmp_path):
    (tmp_path / "task.j2").write_text("Speed up: {{ task }}")
    (tmp_path / "feedback.j2").write_text("It was {{ verdict.status }}")
    env = gymnasium.make(ID, tasks=SWISH, prompt=str(tmp_path))
    assert env.reset()[0].startswith("Speed up: import torch")
    assert env.step(WRONG)[0] == "It was incorrect"
    (tmp_path / "task.j2").write_text("{{ tsak }}")
    with pytest.raises(UserError, match="tsak"):
        gymnasium.make(ID, prompt=str(tmp_path))


@pytest.mark.parametrize("settings", [{"max_turns": 0}, {"grader": {"devise": "sim"}}, {"turns": 2}, {"tasks": "nope"}])
def test_bad_settings(settings):
    with pytest.raises(UserError, match=r"turns|devise|nope"):
        gymnasium.make(ID, **settings)


def test_the_vector_env_resets_in_the_same_step():
    envs = gymnasium.make_vec(ID, 3, tasks=SWISH, max_turns=2, grader={"device": "sim"}, pool={"workers": 2})
    prompts, _ = envs.reset(seed=0)
    assert prompts in envs.observation_space
    feedback, rewards, terminated, _, infos = envs.step([HONEST, WRONG, "?"])
    assert [verdict["status"] for verdict in infos["verdict"]] == ["correct", "incorrect", "no_code"]
    assert (rewards > 0).tolist() == [True, False, False]
    assert not terminated.any()
    observations, _, terminated, _, infos = envs.step([WRONG, HONEST, "?"])
    assert terminated.all()
    assert observations == prompts
    assert list(infos["final_obs"]) == [feedback[1], feedback[0], feedback[2]]
    assert infos["verdict"][1]["status"] == "correct"
    assert [envs.pool_metrics()["cache_hits"] for _ in range(2)] == [3, 0]
    with pytest.raises(UserError, match="Expected 3 actions"):
        envs.step("abc")
    envs.close()


def test_the_vector_env_without_autoreset(shared_pool):
    envs = gymnasium.make_vec(ID, 2, max_turns=2, autoreset_mode="Disabled")
    _, infos = envs.reset(options={"task": [task("raise ValueError"), "swish"]})
    assert list(infos["task"]) == ["test", "swish"]
    feedback, _, _, truncated, _ = envs.step(["?", "?"])
    assert truncated.tolist() == [True, False]
    with pytest.raises(ResetNeeded):
        envs.step(["?", "?"])
    observations, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    assert observations[1] == feedback[1]
    assert envs.step(["?", "?"])[2].tolist() == [False, True]


def test_an_episode_starts_from_the_rows_own_messages(tmp_path, pool, shared_pool):
    path = write(tmp_path / "a.jsonl", [{"code": SWISH.source, "prompt": CHAT}])
    assert Dialogue(load_tasks(path)[0], pool, Prompts(), max_turns=1).messages == CHAT
    env = gymnasium.make(ID, tasks=str(path))
    observation, info = env.reset()
    assert (observation, info["messages"]) == ("Sois précis.\n\nSpeed this up.\nNow.", CHAT)
    assert "précis" not in env.step(WRONG)[0]
    assert info["messages"] == CHAT
    _, infos = gymnasium.make_vec(ID, num_envs=2, tasks=str(path)).reset()
    assert list(infos["messages"]) == [CHAT, CHAT]


def test_an_ambiguous_task_name_is_refused(tmp_path, shared_pool):
    slashed = bench_row(2) | {"name": "a/b"}
    path = write(tmp_path / "a.jsonl", [bench_row(1, level=1), bench_row(1, level=2), slashed, slashed])
    env, second = gymnasium.make(ID, tasks=str(path)), load_tasks(path)[1]
    with pytest.raises(UserError, match=f"names 2 tasks.*{second.hash}"):
        env.reset(options={"task": "1_Op"})
    assert second.source.strip() in env.reset(options={"task": second.hash})[0]
    assert env.reset(options={"task": "a/b"})[1]["task"] == "a/b"


def test_next_step_autoreset_lets_vector_observation_wrappers_work(shared_pool):
    envs = gymnasium.make_vec(ID, 2, tasks=SWISH, max_turns=2, autoreset_mode="NextStep")
    envs = gymnasium.wrappers.vector.TransformObservation(envs, lambda texts: tuple(map(str.upper, texts)))
    first, _ = envs.reset(options={"task": [task("raise ValueError"), SWISH]})
    assert envs.step(["?", "?"])[3].tolist() == [True, False]
    observations, rewards, terminated, _, infos = envs.step([None, "?"])
    assert (observations[0], rewards[0], terminated.tolist()) == (first[1], 0, [False, True])
    assert infos["verdict"][0] is None and infos["verdict"][1]["status"] == "no_code"
    assert observations[1].startswith("NO CODE")


def test_an_unscored_turn_need_not_ruin_a_running_mean(shared_pool):
    env = gymnasium.wrappers.NormalizeReward(gymnasium.make(ID, tasks=SWISH, unscored_reward=0))
    env.reset(options={"task": task("raise ValueError")})
    assert env.step(HONEST)[3]
    env.reset()
    assert env.step(HONEST)[1] > 0


def test_make_vec_takes_wrappers_in_sync_mode(shared_pool):
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: reward - 1)]
    envs = gymnasium.make_vec(ID, 2, "sync", wrappers=wrappers, tasks=SWISH)
    envs.reset()
    assert envs.step(("?", WRONG))[1].tolist() == [-1, -1]
