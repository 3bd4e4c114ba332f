"""The real verifiers, with a scripted model and the real grader: `make test-verifiers`."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgym.pool.pool import Pool
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, WRONG
from tests.support.serving import FAILURE, Troubled, serving

pytestmark = pytest.mark.verifiers


def completion(code):
    choice = {"index": 0, "message": {"role": "assistant", "content": f"```python\n{code}```"}, "finish_reason": "stop"}
    body = {"id": "a", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}
    return 200, body, {"Content-Type": "application/json"}


@pytest.fixture
def play(endpoint, pool, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (tmp_path / "task.py").write_text(SWISH.source)

    def play(*script, source="task.py", pool=pool, **settings):
        import verifiers.v1 as vf

        async def episode():
            async with env.serving():
                return await env.run_episode(next(iter(env.taskset)), vf.ModelContext("scripted", client))

        endpoint.script = list(script)
        monkeypatch.setattr("kernelgym.adapters.scorer.open_pool", lambda *_: pool)
        monkeypatch.setattr(pool, "close", lambda: None)
        client = vf.EvalClientConfig(base_url=f"http://127.0.0.1:{endpoint.server_port}/v1", api_key_var="TEACHER_KEY")
        taskset = {"id": "kernelgym-env", "source": str(tmp_path / source)}
        settings |= {"taskset": taskset, "reward": {"score": "autotriton"}}
        env = vf.load_environment(vf.resolve_env_config(settings))
        return asyncio.run(episode())

    return play


def test_an_episode_has_three_turns_with_feedback_between(play, endpoint):
    episode = play(*map(completion, (WRONG, HONEST, HONEST)))
    (trace,) = episode.traces
    assert (episode.ok, trace.num_turns, trace.reward, trace.metrics["correct"]) == (True, 3, 2, 1)
    asked = [message["content"] for message in endpoint.seen[-1][2]["messages"][::2]]
    assert [
        words in text for words, text in zip((SWISH.source.strip(), "Incorrect", "Correct"), asked, strict=True)
    ] == [True] * 3


def test_the_prompt_follows_the_backend(play, endpoint):
    play(completion(HONEST), grader={"backend": "cuda"}, max_turns=1)
    assert "writing CUDA kernels" in endpoint.seen[0][2]["messages"][0]["content"]


def test_a_data_sets_own_prompt_opens_the_episode(play, endpoint, tmp_path):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write swish."}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"code": SWISH.source, "prompt": prompt}))
    assert play(completion(HONEST), source="rows.jsonl").traces[0].reward == 3
    assert [body["messages"][:2] for _, _, body in endpoint.seen] == [prompt] * 3


def test_a_data_sets_own_prompt_says_when_gradients_are_graded(play, endpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"code": SWISH.source, "prompt": "Write swish."}))
    assert play(completion(HONEST), source="rows.jsonl", grader={"backward": True}, max_turns=2).ok
    openings = [body["messages"][0]["content"] for _, _, body in endpoint.seen]
    assert [text.startswith("Write swish.\n\nThe backward pass is graded") for text in openings] == [True, True]


def test_a_full_context_ends_the_episode_with_what_it_has_earned(play):
    episode = play(completion(HONEST), (400, {"error": {"message": "This model's maximum context length is 9"}}, {}))
    assert (episode.ok, episode.traces[0].reward) == (True, 1)


def test_an_episode_that_cannot_be_scored_fails_and_has_no_reward(play, tmp_path):
    (tmp_path / "broken.py").write_text(SWISH.source.replace("return x *", "return 1 / 0 *"))
    episodes = {
        "disk is full": play(completion(HONEST), pool=Pool([Troubled(fault=FAILURE)])),
        "task is unusable": play(completion(HONEST), source="broken.py"),
        "no such model": play(completion(HONEST), (404, {"error": {"message": "no such model"}}, {})),
    }
    for words, episode in episodes.items():
        (trace,) = episode.traces
        assert (episode.ok, trace.ok, trace.rewards) == (False, False, {})
        assert words in trace.errors[-1].message


def test_vf_eval_as_the_manual_runs_it(endpoint, pool, tmp_path):
    endpoint.script = list(map(completion, (DECOY, HONEST)))
    (tmp_path / "task.py").write_text(SWISH.source)
    with serving(pool) as service:
        arguments = f"kernelgym-env --model scripted --client.base-url http://127.0.0.1:{endpoint.server_port}/v1"
        arguments += " --client.api-key-var TEACHER_KEY --env.taskset.source task.py --env.max-turns 2"
        arguments += f" --env.pool.url {service.url} --no-push --no-rich"
        environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}"}
        program = Path(sys.executable).with_name("vf-eval")
        subprocess.run([program, *arguments.split()], cwd=tmp_path, env=environment, check=True, timeout=300)
    (file,) = tmp_path.rglob("traces.jsonl")
    (trace,) = json.loads(file.read_text())["traces"]
    assert [verdict["status"] for verdict in trace["info"]["verdicts"]] == ["hack", "correct"]
    assert trace["rewards"]["kernelgym"]["score"] > 2
