"""From an endpoint to a cold start: `collect`, `export` and `sft`."""

import pyarrow.parquet
import pytest

from kernelgym import Task, UserError
from kernelgym.config import load_config
from rewards.verdict import Status, Verdict
from tests.support.endpoint import KEY, completion
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, task
from trainers.config import Config
from trainers.launch.plan import make_plan
from trainers.run.episodes import save_episodes
from trainers.sft.collect import run_collection
from trainers.sft.data import read_examples
from trainers.sft.export import Keep, export_chats
from trainers.types import Episode, Job, StopReason, Turn


def test_collect_resumes_and_its_export_teaches_no_hack(endpoint, pool, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trainers.sft.collect.open_pool", lambda *_: pool)
    monkeypatch.setattr(pool, "close", lambda: None)
    for name, source in ("a", SWISH.source), ("b", task(inputs="torch.randn(30, 20)").source):
        (tmp_path / f"{name}.py").write_text(source)
    folder = tmp_path / "run"
    settings = [*endpoint.settings, f"tasks.source={tmp_path}", f"run.dir={folder}", "env.max_turns=2"]

    def collect(*overrides):
        config = load_config(Config, overrides=[*settings, *overrides])
        run_collection(make_plan(config, "teacher", Job.COLLECT, resumed=folder.exists()))

    def reply(body):
        assert "<think>" not in str(body)
        return completion(f"```python\n{DECOY if len(body['messages']) == 1 else HONEST}```", reasoning=f"I see {KEY}")

    endpoint.script = [(400, {"error": "The context length is 9."}, {})]
    with pytest.raises(UserError, match="context length is 9"):
        collect()
    endpoint.script = [completion(None, "length", reasoning="Hm")]
    with pytest.raises(UserError, match="No episode"):
        collect()
    assert "4 replies were cut off" in capsys.readouterr().out
    endpoint.script, endpoint.seen = [reply], []
    collect("collect.tasks=1")
    collect()
    assert len(endpoint.seen) == 4
    assert export_chats(folder, folder / "sft.jsonl", Keep.BEST, 1.0, 1.05) == (2, 2)
    example, _ = read_examples(str(folder / "sft.jsonl"))
    assert ([message["role"] for message in example.messages], example.context_only) == (["user", "assistant"] * 2, {1})
    assert example.messages[2]["content"].startswith("Rejected")
    written = "".join(file.read_text() for file in folder.rglob("*") if file.is_file())
    assert KEY not in written + "".join(capsys.readouterr())


def stored(name, *turns, prompt=()):
    """A turn is its reply and its speedup, or None if it is wrong."""
    verdicts = [Verdict(status=Status.CORRECT if fast else Status.INCORRECT, speedup=fast) for _, fast in turns]
    made = (Turn([], [], [], StopReason.END, 0, "?", text, v) for (text, _), v in zip(turns, verdicts, strict=True))
    return Episode(Task(name, name, prompt=prompt), 0, tuple(made))


@pytest.mark.parametrize(
    ("keep", "min_speedup", "taught"),
    [
        ("best", 0, [["wrong", "slowish", "fastest"], ["b"]]),
        ("best", 1, [["wrong", "slowish", "fastest"]]),
        ("concise", 1.2, [["ok"]]),
        ("improving", 0, [["fastest"]]),
        ("all", 1, [["wrong", "slowish", "fastest"], ["ok", "hardly better"]]),
    ],
)
def test_export_filters(tmp_path, keep, min_speedup, taught):
    opening = (("system", "s"), ("user", "u"))
    episodes = [stored("a", ("wrong", None), ("slowish", 1.1), ("fastest", 3), ("worse", 2), prompt=opening)]
    episodes += [stored("a", ("ok", 1.5), ("hardly better", 1.51), prompt=opening), stored("b", ("b", 0.5))]
    save_episodes(tmp_path, "train-1", episodes)
    save_episodes(tmp_path, "eval-1", [stored("held out", ("no", 9))])
    with (tmp_path / "episodes" / "train-1.jsonl").open("a") as lines:
        lines.write('{"version": 1, "ta')
    export_chats(tmp_path, tmp_path / "out.jsonl", Keep(keep), min_speedup, 1.05)
    examples = read_examples(str(tmp_path / "out.jsonl"))
    assert examples[0].messages[0] == {"role": "system", "content": "s"}
    assert [
        [m["content"] for at, m in enumerate(one.messages) if m["role"] == "assistant" and at not in one.context_only]
        for one in examples
    ] == taught
    with pytest.raises(UserError, match="never overwritten"):
        export_chats(tmp_path, tmp_path / "out.jsonl", Keep(keep), min_speedup, 1.05)
    with pytest.raises(UserError, match="None of the 3"):
        export_chats(tmp_path, tmp_path / "none.jsonl", Keep(keep), 50, 1.05)
    assert not list(tmp_path.glob("*none*"))


def test_episodes_of_the_first_release_are_exported(tmp_path):
    assert export_chats(ROOT / "tests" / "stored" / "run-1", tmp_path / "out.jsonl", Keep.ALL, 0, 1.05) == (2, 2)


def test_stored_episodes_with_tools_open_whole(tmp_path):
    run = ROOT / "tests" / "stored" / "run-tools-2"
    assert export_chats(run, tmp_path / "out.jsonl", Keep.ALL, 0, 1.05) == (1, 2)
    (chat,) = read_examples(str(tmp_path / "out.jsonl"))
    calls = [call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())]
    assert (calls, len(chat.tools), chat.messages[2]["role"]) == (["profile", "write", "submit"], 3, "tool")


def test_dr_kernels_cold_start_format(tmp_path):
    messages = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
    rows = [{"messages": messages, "enable_thinking": thinking, "final_speedup": 1.5} for thinking in (False, None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "cold.parquet")
    examples = read_examples(str(tmp_path / "cold.parquet"))
    assert [(example.messages, example.enable_thinking) for example in examples] == [
        (messages, False),
        (messages, None),
    ]
