"""A service as the pool of the environment, of `eval` and of `train`."""

import socket
from concurrent.futures import wait

import gymnasium
import httpx
import pytest

from kernelgym import Task, UserError
from kernelgym.config import GraderConfig, PoolConfig, load_config
from kernelgym.grader.extract import MAX_REPLY_CHARS
from kernelgym.pool import remote
from kernelgym.pool.start import open_pool
from kernelgym.service import errors
from kernelgym.service.contract import disagreement, expectations
from tests.support.helpers import DECOY, HONEST, SWISH, WRONG, eventually
from tests.support.killing import lines
from tests.support.serving import FAILURE, SIM, TOKEN, serving, troubled
from trainers import cli
from trainers.config import Config
from trainers.evaluation.cli import evaluate, optimize
from trainers.launch.placement import divide_gpus

pytestmark = pytest.mark.xdist_group("service")  # with the service's tests, whose grader and verdicts it shares


@pytest.fixture(scope="module")
def url(pool):
    with serving(pool, token=TOKEN) as client:
        yield client.url


@pytest.fixture(autouse=True)
def client_side(monkeypatch):
    monkeypatch.setenv("KERNELGYM_TOKEN", TOKEN)
    monkeypatch.setattr(remote, "PAUSES", (0.01, 0.01))
    for module in "cli", "launch.pools":
        monkeypatch.setattr(f"trainers.{module}.exit_on_sigterm", lambda: None)


def connect(url, **grader):
    return open_pool(PoolConfig(url=url), GraderConfig(**grader), seed=0)


def code(number):
    return f"import torch\nModelNew = {number}\n"


def assert_no_token(folder, *logs):
    files = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    assert len(files) > 2
    assert not any(TOKEN.encode() in content for content in (*files, *map(str.encode, logs)))


def test_verdicts_equal_those_of_a_local_pool(url, pool):
    replies = HONEST, f"# é\n\n{WRONG}", "half of \ud800", "x" * 20 * MAX_REPLY_CHARS
    with connect(url + "/") as remote_pool:
        for reply in replies:
            assert remote_pool.submit(SWISH, reply).result() == pool.submit(SWISH, reply).result()
        assert remote_pool.metrics() == {"submitted": 4, "verdicts": 4, "retries": 0, "infra_errors": 0}
    with pytest.raises(UserError, match="closed"):
        remote_pool.submit(SWISH, HONEST)


def test_the_environment(url):
    envs = gymnasium.make_vec("kernelgym:KernelGym-v0", num_envs=3, tasks=SWISH, pool={"url": url})
    envs.reset(seed=0)
    _, rewards, _, _, infos = envs.step([HONEST, WRONG, DECOY])
    envs.close()
    assert [verdict["status"] for verdict in infos["verdict"]] == ["correct", "incorrect", "hack"]
    assert rewards[0] > 2 > 0 == rewards[1] == rewards[2]


def test_eval(url, tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ready" / "a").mkdir(parents=True)
    for name, text in {"a.py": SWISH.source, "ready/a/1.py": HONEST, "ready/a/2.py": DECOY, "c.yaml": ""}.items():
        (tmp_path / name).write_text(text)
    settings = ["tasks.source=a.py", "eval.solutions=ready", "run.dir=out", f"pool.url={url}"]
    with pytest.raises(UserError, match=r"grader\.baseline=eager, but grader\.baseline=both.*eval\.compile=false"):
        evaluate("c.yaml", settings)
    evaluate("c.yaml", [*settings, "eval.compile=false"])
    (line,) = lines(tmp_path / "out" / "metrics.jsonl")
    assert (line["eval/correct"], line["eval/hack"]) == (0.5, 0.5)
    assert_no_token(tmp_path / "out", *capfd.readouterr(), caplog.text)
    with pytest.raises(UserError, match="new seeds"):
        optimize("a.py", [f"pool.url={url}", "policy.model=any"])


def test_train(url, tmp_path, capfd, caplog):
    short = ["sft.demonstrations=16", "train.steps=1", "train.tasks_per_step=1", "train.episodes_per_task=2"]
    short += [
        "tasks.source=chains:name=relu_sigmoid,relu_sin_neg",
        "tasks.holdout=1",
        "eval.samples=1",
        "env.max_turns=1",
    ]
    cli.train("quickstart", [*short, f"pool.url={url}", f"run.dir={tmp_path}"])
    step = lines(tmp_path / "metrics.jsonl")[-1]
    assert (step["step"], step["pool/verdicts"] >= 2, step["pool/infra_errors"]) == (1, True, 0)
    assert_no_token(tmp_path, *capfd.readouterr(), caplog.text)


def test_no_gpu_of_this_machine_grades():
    config = load_config(Config, "quickstart", ["grader.device=cuda", "pool.url=http://127.0.0.1:1"])
    assert divide_gpus(config, 2).grade == ()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (f"pool.url=http://me:{TOKEN}@127.0.0.1:1", "KERNELGYM_TOKEN"),
        (f"pool.url=http://127.0.0.1:1?token={TOKEN}", "KERNELGYM_TOKEN"),
        ("pool.url=127.0.0.1:1", "http://HOST:PORT"),
        ("pool.gpus=[0]", "pool.gpus"),
        ("pool.train_trials=2", "pool.train_trials"),
    ],
)
def test_a_bad_config_is_explained_without_its_secret(setting, words):
    with pytest.raises(UserError, match=words) as error:
        load_config(Config, "quickstart", ["pool.url=http://127.0.0.1:1", setting])
    assert TOKEN not in str(error.value)


def test_a_service_that_does_not_fit_is_refused_at_the_start(url, monkeypatch):
    connect(url, timeout=1, cache=False).close()  # such keys are the service's own affair
    with pytest.raises(UserError, match=r"grader\.device=sim grader\.protocol=strict, but grader\.device=cuda"):
        connect(url, device="cuda", protocol="drkernel")
    with pytest.raises(UserError, match="No KernelGym service"):
        connect(f"{url}/v1")
    with socket.socket() as closed, pytest.raises(UserError, match="No KernelGym service"):
        closed.bind(("127.0.0.1", 0))
        connect(f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setenv("KERNELGYM_TOKEN", "another-secret")
    with pytest.raises(UserError, match="KERNELGYM_TOKEN") as error:
        connect(url)
    assert "another-secret" not in str(error.value)


def test_a_failure_is_retried_and_then_is_ours(caplog):
    with troubled(fault=FAILURE, token=TOKEN) as (client, _), connect(client.url) as remote_pool:
        verdict = remote_pool.submit(SWISH, HONEST).result()
        assert (verdict.status, verdict.task_hash, "disk is full" in verdict.feedback) == (
            "infra_error",
            SWISH.hash,
            True,
        )
        assert remote_pool.metrics() == {"submitted": 1, "verdicts": 1, "retries": 2, "infra_errors": 1}
    assert ("Trying again" in caplog.text, TOKEN in caplog.text) == (True, False)


def test_it_outlasts_a_restart_but_not_with_other_settings(monkeypatch):
    with troubled() as (client, _):
        remote_pool, port = connect(client.url), client.base_url.port
    with remote_pool:
        assert remote_pool.submit(SWISH, code(1)).result().status == "infra_error"
        monkeypatch.setattr(remote, "PAUSES", (0.1,) * 300)
        future = remote_pool.submit(SWISH, code(2))
        with troubled(port=port):
            assert future.result().feedback == code(2)
        with troubled(port=port, grader=GraderConfig(device="sim", tf32=True)), pytest.raises(UserError, match="tf32"):
            remote_pool.submit(SWISH, code(3)).result()


def test_a_service_that_stops_answering_does_not_hang_the_run(monkeypatch):
    monkeypatch.setattr(remote, "ANSWER_SECONDS", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        remote.RemotePool(f"http://127.0.0.1:{mute.getsockname()[1]}", SIM, max_queue=1) as remote_pool,
    ):
        assert remote_pool.submit(SWISH, HONEST).result(30).status == "infra_error"


def test_a_full_queue_is_waited_out_and_uses_up_no_try(monkeypatch):
    monkeypatch.setitem(errors.HEADERS, 429, {})  # with no Retry-After, the client takes its own first pause
    with troubled(held=True, max_queue=1) as (client, worker), connect(client.url) as remote_pool:
        futures = [remote_pool.submit(SWISH, code(number)) for number in range(4)]
        assert not wait(futures, 0.5).done
        worker.go.set()
        assert [future.result().feedback for future in futures] == list(map(code, range(4)))
        assert remote_pool.metrics()["retries"] == 0


def test_closing_cancels_the_work_at_the_service():
    with troubled(held=True) as (client, _):
        with connect(client.url) as remote_pool:
            futures = [remote_pool.submit(SWISH, code(number), evaluation=bool(number)) for number in range(32)]
            assert eventually(lambda: client.get("/queue/status").json()["pending"] == 31)
        assert all(future.cancelled() for future in futures)
        assert eventually(lambda: client.get("/queue/status").json()["pending"] == 0)


LATER = {"backward": True, "training_mode": True, "shapes": {"n": [1, 2], "m": [3]}, "hidden_workloads": 1}


@pytest.mark.parametrize("key", LATER)
def test_later_settings_must_agree_and_need_no_later_service_at_their_defaults(key):
    usual, asking = SIM, GraderConfig(device="sim", **{key: LATER[key]})
    earlier = usual.model_dump(mode="json", exclude=set(LATER))
    assert disagreement(expectations(usual), earlier) is None
    assert expectations(usual).keys() <= earlier.keys()  # an earlier service checks each request too
    assert f"no grader setting '{key}'" in disagreement(expectations(asking), earlier)
    for ours, theirs in (usual, asking), (asking, usual):
        assert f"grader.{key}=" in disagreement(expectations(ours), theirs.model_dump(mode="json"))
    for expected in expectations(asking), {"backend": "triton"}:
        assert disagreement(expected, asking.model_dump(mode="json")) is None


def test_workloads_cross_the_service_unless_it_is_too_old_for_them(url, pool, monkeypatch):
    listed = Task("listed", f"n = 1\n{SWISH.source}\nWORKLOADS = [{{'n': 2}}]")

    async def earlier_answer(*_):
        return httpx.Response(200, json={"status": "no_code"}, request=httpx.Request("POST", url))

    with connect(url) as remote_pool:
        assert remote_pool.submit(listed, "").result().workloads == pool.submit(listed, "").result().workloads != ()
        monkeypatch.setattr(remote.RemotePool, "_post", earlier_answer)
        assert [remote_pool.submit(task, "").result().status for task in (SWISH, listed)] == ["no_code", "task_error"]
