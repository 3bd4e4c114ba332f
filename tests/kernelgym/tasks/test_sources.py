import json
import os
import subprocess
import sys

import pytest

from kernelgym import Task, UserError, load_tasks
from kernelgym.config import load_config
from tests.support.helpers import ROOT
from tests.support.task_files import CHAT, PROMPT, bench_row, code, rl_row, write, write_checkout
from trainers.config import TasksConfig


def names(source):
    return [task.name for task in load_tasks(source)]


@pytest.fixture
def checkout(tmp_path):
    return write_checkout(tmp_path / "KernelBench")


def test_a_checkout_gives_its_tasks_alone_in_numeric_order(checkout, monkeypatch):
    tasks = load_tasks(checkout)
    assert [(task.level, task.id, task.name) for task in tasks] == [
        (1, "2", "2_ReLU"),
        (1, "10", "10_Conv2d"),
        (1, "19", "19_Tanh"),
        (2, "2", "2_Conv_ReLU"),
        (10, "1", "1_Net"),
    ]
    assert load_tasks(checkout / "KernelBench") == tasks
    monkeypatch.chdir(checkout / "KernelBench" / "level1")
    assert load_tasks(".") == tasks[:3]
    assert load_tasks("2_ReLU.py") == tasks[:1]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("level=2,10", ["2_Conv_ReLU", "1_Net"]),
        ("level=1:id=1-5,19", ["2_ReLU", "19_Tanh"]),
        ("level=1-2:name=*conv*", ["10_Conv2d", "2_Conv_ReLU"]),
        ("name=1_Net,2_ReLU", ["2_ReLU", "1_Net"]),
        (f"hash={Task('', code(2)).hash[:6]}", ["19_Tanh"]),
        pytest.param("id=" + ",".join(["19"] * 200), ["19_Tanh"], id="longer than a file's name"),
    ],
)
def test_filters_survive_a_config_override(checkout, filters, expected):
    assert names(load_config(TasksConfig, overrides=[f"source={checkout}:{filters}"]).source) == expected


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        ("levle=1", "Did you mean 'level'"),
        ("level1", "such as level=1"),
        ("level=1:level=2", "twice"),
        ("level=1,7", "level=7. Choose from: 1, 10, 2"),
        ("name=2_ReLU,19_Tnah", "Did you mean '19_Tanh'"),
        ("level=2:id=19", "level=2 and id=19 together"),
        ("split=level_1", "hf_split"),
        ("hf_split=train", "only to a Hub"),
        ("holdout=0.2", "split=train or split=test"),
        ("split=test:holdout=20", "between 0 and 1"),
        ("split=test:seed=x", "whole number"),
        ("split=test:holdout=0.0000001", "none of the 5 tasks"),
    ],
)
def test_bad_filters(checkout, filters, words):
    with pytest.raises(UserError, match=words):
        load_tasks(f"{checkout}:{filters}")


def test_a_path_may_have_colons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("run:id=3", "hf:local"):
        write(tmp_path / folder / "a.jsonl", [bench_row(1), bench_row(2)])
        assert names(folder) == ["1_Op", "2_Op"]
        assert names(f"{folder}/a.jsonl:id=2") == ["2_Op"]


def test_a_split_depends_only_on_a_tasks_content(tmp_path):
    rows = [bench_row(number) for number in range(400)]
    whole, part = write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.parquet", rows[:199:-1])
    train, test = (set(names(f"{whole}:split={side}:holdout=0.25")) for side in ("train", "test"))
    assert (len(train) + len(test), len(train | test)) == (400, 400)
    assert 75 < len(test) < 125
    assert set(names(f"{part}:split=test:holdout=0.25")) == test & set(names(part))
    assert set(names(f"{whole}:split=test")) < test
    assert set(names(f"{whole}:split=test:holdout=0.25:seed=1")) != test


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
def test_both_shapes_in_each_format(tmp_path, suffix):
    assert load_tasks(write(tmp_path / f"a{suffix}", [bench_row(7, level=2)])) == [
        Task("7_Op", code("2.7"), level=2, id="7")
    ]
    assert load_tasks(write(tmp_path / f"b{suffix}", [rl_row(1, name="é", level="3")])) == [
        Task("é", code(1), entry_point="Net", prompt=PROMPT, level=3, id="u1")
    ]


def test_a_folder_of_shards(tmp_path):
    for number in (10, 2):
        write(tmp_path / "data" / f"part-{number}.parquet", [bench_row(number)])
    assert names(tmp_path) == ["2_Op", "10_Op"]
    (tmp_path / "convert.py").touch()
    with pytest.raises(UserError, match="both Python and Parquet"):
        load_tasks(tmp_path)


def test_a_default_name_does_not_depend_on_the_rows_position(tmp_path):
    rows = [rl_row(1), rl_row(2)]
    tasks = load_tasks(write(tmp_path / "a.jsonl", rows))
    assert [task.name for task in tasks] == [f"relu_cumsum_{task.hash[:8]}" for task in tasks]
    assert load_tasks(write(tmp_path / "b.jsonl", rows[::-1])) == tasks[::-1]


@pytest.mark.parametrize(
    "change",
    [
        lambda row: {f"{key.title()} ": value for key, value in row.items()},
        lambda row: row | {key: json.dumps(row[key]) for key in ("prompt", "reward_model", "extra_info")},
        lambda row: row | {"prompt": [json.dumps({"Role": m["role"].title(), "CONTENT": m["content"]}) for m in CHAT]},
        lambda row: row | {"reward_model": {"Ground_Truth": "\ufeff" + code(1).replace("\n", "\r\n")}},
        lambda row: row | {"code": code(1), "source": "github", "name": None, "problem_id": float("nan")},
        lambda row: row | {"level": 2.0},
        lambda row: row | {"level": "level_2"},
        json.dumps,
    ],
)
def test_untidy_rows_load_like_clean_ones(tmp_path, change, caplog):
    row = rl_row(1, name="é", level=2)
    assert load_tasks(write(tmp_path / "a.jsonl", [change(row)] * 2)) == load_tasks(
        write(tmp_path / "b.json", [row] * 2)
    )
    assert caplog.messages == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_untidy_files_load_like_clean_ones(tmp_path, encoding):
    rows = [rl_row(1, name="é"), bench_row(2) | {"prompt": "[INST] A line\u2028separator"}]
    lines = "".join(f"\r\n{json.dumps(row, ensure_ascii=False)}\r\n " for row in rows)
    (tmp_path / "Tâches.JSONL").write_bytes(lines.encode(encoding))
    tasks = load_tasks(tmp_path / "Tâches.JSONL")
    assert tasks == load_tasks(write(tmp_path / "clean.jsonl", rows))
    assert tasks[1].prompt == (("user", rows[1]["prompt"]),)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"code": "cut', "not valid JSON"),
        ("[1, 2]", "must be an object"),
        ('{"code": "print(1)"}', "no task's source"),
        (json.dumps({"code": code(1), "Code": code(2)}), "'code' and 'Code'"),
        (json.dumps(rl_row(1) | {"code": code(2)}), "'code' and 'reward_model.ground_truth'"),
        (json.dumps(rl_row(1) | {"reward_model": "{'a': 1}"}), "'reward_model' is not valid JSON"),
        (json.dumps(rl_row(1) | {"prompt": CHAT[:1]}), "must end with the user's"),
        (json.dumps(rl_row(1) | {"prompt": [{"from": "human", "value": "Go"}]}), "'role'"),
        (json.dumps(rl_row(1, entry_point="NET")), "no class 'NET'"),
        (json.dumps(rl_row(1, level="easy")), "'level'"),
        (json.dumps({"code": code(1) + "# \ud83d"}), "half of a Unicode"),
    ],
    ids=lambda value: value[-24:],
)
@pytest.mark.parametrize("before", [0, 1])
def test_a_bad_row_is_reported_and_the_rest_loads(tmp_path, caplog, line, words, before):
    good = json.dumps(bench_row(1))
    (path := tmp_path / "a.jsonl").write_text("\n".join([good] * before + ["", line, good]))
    assert names(path) == ["1_Op"] * (before + 1)
    (message,) = caplog.messages
    assert f"{path}, line {before + 2}: " in message
    assert words in message


def test_thousands_of_bad_rows_take_a_few_lines(tmp_path, caplog):
    bad = [bench_row(0) | {"code": None}] * 3000
    with pytest.raises(UserError, match=r"a\.parquet, row 1: no task's source"):
        load_tasks(write(tmp_path / "a.parquet", bad))
    assert names(write(tmp_path / "b.parquet", [bench_row(1), *bad])) == ["1_Op"]
    assert len(caplog.messages) == 11
    assert "b.parquet, row 2: " in caplog.messages[0]
    assert "3000 bad rows" in caplog.messages[-1]


def test_a_bad_file_in_a_folder_is_skipped(tmp_path, caplog):
    (tmp_path / "a.py").write_text(code(1))
    (tmp_path / "b.py").write_bytes("# é".encode("latin-1"))
    assert names(tmp_path) == ["a"]
    assert "b.py is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", "\n", "no rows"),
        ("a.json", '[\n{"code": 1},\n{"co', "line 3: not a valid JSON list"),
        ("a.parquet", "version https://git-lfs", "Cannot read the Parquet file"),
        ("a.csv", "code,name", "JSON Lines or Parquet"),
    ],
)
def test_unreadable_files(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=words):
        load_tasks(tmp_path / name)


HUB_SCRIPT = """
import json, sys
from kernelgym import UserError, load_tasks
for source in sys.argv[1:]:
    try:
        print(json.dumps([(task.level, task.id, len(task.prompt)) for task in load_tasks(source)]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


def test_hub_data_sets(tmp_path):
    """This runs in a process of its own, since `datasets` reads `HF_HUB_OFFLINE` only when it is imported."""
    for level in (1, 2):
        write(tmp_path / f"us/bench/data/level_{level}-00000-of-00001.parquet", [bench_row(5, level)])
    write(tmp_path / "us/rl/rl.parquet", [rl_row(1)])
    sources = ["bench", "bench:hf_split=level_2", "rl", "bench:hf_split=level2", "rl:split=train", "gone"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", HUB_SCRIPT, *(f"hf:us/{source}" for source in sources)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    *loaded, misspelt, ambiguous, missing = map(json.loads, result.stdout.splitlines())
    assert loaded == [[[1, "5", 0], [2, "5", 0]], [[2, "5", 0]], [[None, "u1", 2]]]
    assert "Did you mean 'level_2'" in misspelt
    assert "hf_split=train" in ambiguous
    assert missing.startswith("Cannot load the Hub data set 'us/gone': ")
