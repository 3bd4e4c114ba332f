from operator import attrgetter

import pytest

from docs import config_reference
from kernelgym import Task, UserError, load_tasks
from kernelgym.config import load_config
from kernelgym.files import CONFIGS
from tests.support.helpers import SWISH
from trainers.config import Config
from trainers.run.folder import dump_config


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load_and_survive_being_stored(path, tmp_path):
    config = load_config(Config, path)
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config(Config, tmp_path / "stored.yaml") == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_layers_then_overrides(tmp_path, encoding):
    (tmp_path / "bäse one.yaml").write_text("extends: quickstart\ntrain: {steps: 5, save_every: 2}\npool.kind: local\n")
    text = "extends: bäse one.yaml\r\ntrain:\r\n  steps: 7\r\n  learning_rate: 1e-6\r\neval:\r\n  # every: 2\r\n"
    (tmp_path / "top.yaml").write_bytes(text.encode(encoding))
    config = load_config(Config, tmp_path / "top.yaml", ["seed=3", "train.save_every=9", "run.dir=2024"])
    assert (config.policy.model, config.seed, config.run.dir) == ("tiny", 3, "2024")
    assert (config.train.steps, config.train.save_every, config.train.learning_rate) == (7, 9, 1e-6)
    assert config.pool.kind == "local"
    assert config.eval == load_config(Config, "quickstart").eval


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("extends: c.yaml", "extends itself"),
        ("extends: gone.yaml", "gone.yaml"),
        ("- a list", "keys and values"),
        ("train:\n\tsteps: 1", "line 2"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("seed: ${nowhere}", "nowhere"),
        ("seed: 1", "must set 'policy.model'"),
        ("extends: quickstart\ntrain: 5", "'train' is a section"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=words):
        load_config(Config, tmp_path / "c.yaml")


def test_the_reference_is_what_the_schema_gives():
    assert config_reference.PAGE.read_text() == config_reference.page(), "Run python -m docs.config_reference"


def test_task_sources(tmp_path):
    (tmp_path / "level1").mkdir()
    (tmp_path / "level1" / "b.py").write_bytes(b"\xef\xbb\xbf" + SWISH.source.replace("\n", "\r\n").encode())
    (tmp_path / "a.py").write_text("raise SystemExit('loading must not run this')")
    (tmp_path / "__init__.py").touch()
    tasks = load_tasks(tmp_path)
    assert [task.name for task in tasks] == ["a", "b"]
    assert tasks[1].hash == SWISH.hash
    mixed = load_tasks(["builtin/swish", str(tmp_path / "a.py"), Task("own", "")])
    assert [task.name for task in mixed] == ["swish", "a", "own"]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("seed", "0123", 123),
        ("seed", "0189", 189),
        ("pool.gpus", "[010, 1]", (10, 1)),
        ("run.dir", "None", None),
        ("run.dir", "'None'", "None"),
        ("pool.workers", "None", None),
        *(("run.dir", name, name) for name in ("0123", "1.10", "1e3", "no", "12:30", "2026-01-01", "1_000")),
        ("train.learning_rate", "1e-6", 1e-6),
        ("seed", "0_123", 123),
        ("run.wandb_project", "''", None),
        (
            "ablation.variants",
            "{a: {run.wandb_project: None, env: {prompt: 1.10}}}",
            {"a": {"run.wandb_project": None, "env": {"prompt": "1.10"}}},
        ),
        ("policy.api.body", "{n: 010, t: 0.70, stop: []}", {"n": 10, "t": 0.7, "stop": []}),
    ],
)
def test_a_value_is_read_as_it_was_meant(tmp_path, key, text, value):
    (tmp_path / "c.yaml").write_text(f"extends: quickstart\n{key}: {text}\n")
    for config in load_config(Config, "quickstart", [f"{key}={text}"]), load_config(Config, tmp_path / "c.yaml"):
        assert attrgetter(key)(config) == value
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config(Config, tmp_path / "stored.yaml") == config


@pytest.mark.parametrize(
    "override",
    [
        *("pool.workers=True", "train.learning_rate=true", "seed=yes", "pool.gpus=[true]", "grader.timeout=1:30"),
        *("pool.gpus=[]", 'pool.url=""', "run.dir=''", "train.gpus=[]"),
    ],
)
def test_a_value_that_could_be_misread_is_refused_by_name(tmp_path, override):
    (tmp_path / "c.yaml").write_text(f"extends: quickstart\n{override.replace('=', ': ')}\n")
    for arguments in ("quickstart", [override]), (tmp_path / "c.yaml",):
        with pytest.raises(UserError, match=f"'{override.partition('=')[0]}'"):
            load_config(Config, *arguments)


def test_a_url_from_an_unset_variable_is_refused():
    with pytest.raises(UserError, match=r"'pool\.url' is empty"):
        load_config(Config, "quickstart", ["pool.url="])


def test_a_stored_config_with_empty_values_still_opens(tmp_path):
    stored = dump_config(config := load_config(Config, "quickstart"))
    (tmp_path / "config.yaml").write_text(
        stored.replace("gpus: null", "gpus: []").replace("address: null", "address: ''")
    )
    assert load_config(Config, tmp_path / "config.yaml") == config


def test_an_override_with_no_value_is_null_and_warns(caplog):
    assert load_config(Config, "quickstart", ["reward.speedup_cap="]).reward.speedup_cap is None
    assert "means reward.speedup_cap=null" in caplog.text
    with pytest.raises(UserError, match=r"for 'tasks\.source': "):
        load_config(Config, "quickstart", ["tasks.source="])


@pytest.mark.parametrize(
    ("overrides", "shapes"),
    [
        ([], {"rows": (4,), "n": (128, 1000)}),
        (["grader.shapes.n=[010,1_000]", "grader.shapes.m=7"], {"rows": (4,), "n": (10, 1000), "m": (7,)}),
        (["grader.shapes.n=null"], {"rows": (4,)}),
        (["grader.shapes={}"], {}),
        (["grader.shapes=null", "grader.shapes.m=[2]"], {"m": (2,)}),
        (["grader.shape.n=[2]"], "Unknown config key 'grader.shape'. Did you mean 'shapes'"),
        (["grader.shapes.n=128,1000"], "n must be a list of positive whole numbers"),
        (["grader.shapes=128"], "expected sizes by name"),
    ],
)
def test_shapes_are_layered_axis_by_axis(tmp_path, overrides, shapes):
    (tmp_path / "base.yaml").write_text("extends: quickstart\ngrader: {shapes: {rows: 4, n: [1]}}")
    (file := tmp_path / "c.yaml").write_text("extends: base.yaml\ngrader.shapes.n: [128, 1000]")
    if isinstance(shapes, str):
        with pytest.raises(UserError, match=shapes):
            load_config(Config, file, overrides)
    else:
        assert load_config(Config, file, overrides).grader.shapes == shapes
