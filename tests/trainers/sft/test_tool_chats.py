"""An endpoint's native tool calls, from `collect` through `export` and `sft` to the report."""

import asyncio
import base64
import gzip
import json
import re

import httpx
import pyarrow.parquet
import pytest

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.envs.tools import schema
from tests.support.agents import call, calling
from tests.support.base_model import base_model, write_chats
from tests.support.endpoint import KEY, chunk, completion, stream
from tests.support.helpers import HONEST, SWISH
from trainers import hf
from trainers.config import Config, PolicyConfig
from trainers.inference.base import ChatRequest
from trainers.inference.endpoint import EndpointPolicy
from trainers.launch.plan import make_plan
from trainers.report import write_report
from trainers.sft.collect import run_collection
from trainers.sft.data import check_rendering, read_examples
from trainers.sft.export import Keep, export_chats
from trainers.sft.train import supervised_rows
from trainers.types import Job


def native(name, arguments="{}", **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def test_a_teachers_tool_calls_become_cold_start_rows_and_a_report(endpoint, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("trainers.sft.collect.open_pool", lambda *_: pool)
    monkeypatch.setattr(pool, "close", lambda: None)
    (tmp_path / "a.py").write_text(SWISH.source)
    signed = native("profile", '{"target": "reference"}', id="a", extra_content={"signature": "s"})
    code = json.dumps({"code": f"{HONEST}# </pre><script>{KEY}"})
    endpoint.script = [
        completion(None, "tool_calls", tool_calls=[signed], reasoning_content="Look first."),
        completion(None, "tool_calls", tool_calls=[native("write", '{"code": "x', id="b")]),
        completion("I will", "length"),
        completion("Here.", "tool_calls", tool_calls=[native("write", code, id="c"), native("submit", "", id="d")]),
    ]
    folder = tmp_path / "run"
    own = f"tasks.source={tmp_path / 'a.py'}", f"run.dir={folder}", "env.id=KernelAgent-v0", "env.max_turns=1"
    run_collection(make_plan(load_config(Config, overrides=[*endpoint.settings, *own]), "teacher", Job.COLLECT))

    body = endpoint.seen[-1][2]
    _, first, profile, second, refusal, _, cut_off = body["messages"]
    assert body["tools"][0] == schema("write")
    assert first == {"role": "assistant", "content": None, "tool_calls": [signed], "reasoning_content": "Look first."}
    assert (profile["role"], profile["tool_call_id"], "sigmoid" in profile["content"]) == ("tool", "a", True)
    assert second["tool_calls"][0]["function"]["arguments"] == "{}" and "not whole JSON" in refusal["content"]
    assert cut_off["role"] == "user" and "cut off" in cut_off["content"]

    out = folder / "sft.jsonl"
    assert export_chats(folder, out, Keep.BEST, 1.0, 1.05) == (1, 1)
    (example,) = read_examples(str(out))
    assert example.context_only == {3, 5}  # the calls that could not be carried out
    chat = hf.load_chat(model := base_model(tmp_path / "base"), PolicyConfig(model=model, chat_template="chatml"))
    check_rendering([example], chat)
    (row,), _ = supervised_rows([example], chat)
    taught = chat.tokenizer.decode([token for token in row["labels"] if token != hf.IGNORED])
    assert taught.startswith("<think>\nLook first.") and taught.count("<tool_call>") == 3 and "1x" not in taught

    write_report([folder], page := folder / "report.html")
    (html,) = json.loads(gzip.decompress(base64.b64decode(re.search(r"H4sI[\w+/=]+", page.read_text())[0])))
    assert "Calls profile" in html and "could not be read" in html and "Time by operator" in html
    assert "</pre><script>" not in html
    assert KEY not in "".join(file.read_text() for file in folder.rglob("*") if file.is_file())


def part(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def ask(endpoint, script, chat):
    async def run():
        async with httpx.AsyncClient(trust_env=False) as http:
            policy = EndpointPolicy(load_config(Config, overrides=endpoint.settings).policy, http)
            return await policy.complete([ChatRequest(chat, 0, tools=[schema("run")])], 1)

    endpoint.script = script
    return asyncio.run(run())[0]


@pytest.mark.parametrize(
    "parts",
    [
        [
            part("run", index=0, id="a"),
            part("check", "{}", index=1, id="b"),
            part(None, '{"code"', index=0),
            part("", ': "1"}', index=0, id=""),
        ],
        [part("run", '{"code": "1"}', index=0, id="a"), part("check", "{}", index=0, id="b")],
        [part("run", {"code": "1"}), part("check", "{}")],
    ],
    ids=["in-pieces", "one-index", "no-index-or-id"],
)
def test_streamed_calls_are_put_together(endpoint, parts):
    usage = {"choices": [], "usage": {"completion_tokens": 9}}
    answer = ask(endpoint, [stream(*parts, chunk("tool_calls"), usage, "[DONE]")], [{"role": "user", "content": "?"}])
    functions = [one["function"] for one in answer.message["tool_calls"]]
    assert functions == [{"name": "run", "arguments": '{"code": "1"}'}, {"name": "check", "arguments": "{}"}]
    assert (answer.stop, answer.tokens) == ("end", 9)


def test_reasoning_is_sent_back_unless_the_service_refuses_it(endpoint):
    refusal = 400, {"error": {"message": "property 'reasoning_content' is unsupported"}}, {}
    ask(endpoint, [refusal, completion("Done.")], [calling(call("check")) | {"reasoning_content": "Hm."}])
    assert ["reasoning_content" in body["messages"][0] for *_, body in endpoint.seen] == [True, False]


def test_tool_chats_read_alike_from_an_endpoints_json_and_from_parquet(tmp_path):
    def record(*calls):
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": None, "tool_calls": list(calls)}]
        return {"messages": messages, "tools": [schema("run"), schema("profile")]}

    (lines := tmp_path / "a.jsonl").write_text(json.dumps(record(native("run", '{"code": "1"}'), native("check"))))
    table = pyarrow.Table.from_pylist([record(native("run", {"code": "1"}), native("check", {}))])
    pyarrow.parquet.write_table(table, parquet := tmp_path / "a.parquet")
    (ours,), (theirs,) = read_examples(str(lines)), read_examples(str(parquet))
    assert (ours.messages, ours.tools) == (theirs.messages, theirs.tools)
    assert [one["function"] for one in ours.messages[1]["tool_calls"]] == [call("run", code="1"), call("check")]
    lines.write_text(json.dumps(record({"name": "run"})))
    with pytest.raises(UserError, match=r"line 1: each of 'tool_calls'"):
        read_examples(str(lines))


def test_a_column_of_tools_means_nothing_in_a_chat_that_calls_none(tmp_path):
    (example, *_) = read_examples(write_chats(tmp_path / "a.jsonl", tools=["search"]).removeprefix("sft.data="))
    assert not example.tools
